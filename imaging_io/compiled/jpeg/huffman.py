"""JPEG's Huffman coding, as its lossy and lossless processes share it.

A symbol is a code and then the bits of a value. Each look-up must wait for the one before it, which sets the pace.
So a table's slot holds two symbols where it can. After the slots come the counts and symbols of B.2.4.2.
"""

from typing import Any

import numpy as np

from imaging_io.compiled.jpeg.layout import AC, DC, SLOT_BITS, SLOTS
from imaging_io.compiled.primitives import Bytes, Longs, big_endian, copy_through, inlined, offset, rarely, view

END_OF_IMAGE, FIRST_RESTART = 0xD9, 0xD0  # the codes of markers
END_OF_BLOCK = 128  # an advance that no run of zeros reaches


@inlined
def unstuff(data: Bytes, start: int, size: int, coded: Bytes) -> tuple[int, int]:
    """Copies up to the next marker, less the zero after each FF. Returns the bits copied, and where its code is."""
    copied = 0
    while start < size:
        count = copy_through(offset(coded, copied), offset(data, start), 0xFF, size - 1 - start)
        if not count:
            break
        start, copied = start + count, copied + count
        if data[start]:
            while data[start] == 0xFF and start < size - 1:  # a marker may be padded (B.1.1.2)
                start += 1
            return 8 * (copied - 1), start
        start += 1
    return -1, 0


@inlined
def _peek(coded: Bytes, bit: int) -> np.uint64:
    """At least 57 bits from there on."""
    return big_endian(coded, bit >> 3) << np.uint64(bit & 7)


@inlined
def look_up(table: Longs, kind: int, coded: Bytes, bit: int, skipped: int) -> tuple[int, int, int, int, int, int]:
    """The bits, advance and value of a slot's first symbol; then those of both, and the last one's value.

    A symbol that is alone is given twice, with 0 as its first value. Only a value's lower 16 bits count.
    All is 0 for a bad code. They begin `skipped` bits after `bit`, so that reading need not wait for the last look-up.
    """
    window = _peek(coded, bit) << np.uint64(skipped)  # leaves 26 bits or more, and no slot takes over 25
    slot = table[_top(window, SLOT_BITS)]
    if rarely(not slot):
        window = _peek(coded, bit + skipped)
        slot = _long_code(table, kind, window)
    first_value, last_value = slot >> 32, _top(window, slot) + (slot >> 48)
    return slot >> 16 & 255, slot >> 24 & 255, first_value, slot & 255, slot >> 8 & 255, last_value


@inlined
def _top(window: np.uint64, bits: int) -> Any:
    return np.int64(window >> np.uint64(-bits & 63))


@inlined
def _slot(kind: int, first: int, code: int, length: int, symbol: int, sign: int) -> int:
    """From the lowest byte up: the bits and advance of all; those of the `first` symbol; its value; and a bias.

    The bias, added to all the bits taken, gives the last value, so most of its bits may lie past those that choose the
    slot. `code` includes the first symbol. `sign` is the bit after it, which is 0 for a negative value (F.2.2.1).
    """
    size, advance = symbol & 15, 1
    bias = -(code << size) - (0 if sign else (1 << size) - 1)
    if kind == AC:
        advance = (symbol >> 4) + 1 if size or symbol == 0xF0 else END_OF_BLOCK
    elif symbol == 16:  # H.1.2.2
        bias += 32768
    both = length + size | ((first >> 8 & 255) + advance) << 8
    return both | (first or both) << 16 | bias << 48


@inlined
def _long_code(table: Longs, kind: int, window: np.uint64) -> int:
    """The slot of a code that is too long to have one, by the search of figure F.16."""
    counts, code, number = view(offset(table, SLOTS), np.uint8), 0, 16
    for length in range(1, 17):
        found = _top(window, length)
        if found < code + counts[length - 1]:
            return _slot(kind, 0, found, length, counts[number + found - code], _top(window, length + 1) & 1)
        code, number = (code + counts[length - 1]) << 1, number + counts[length - 1]
    return 0


@inlined
def _fill_after(table: Longs, kind: int, first: int, prefix: int) -> None:
    """Fills the slots that begin with `prefix`, the bits of the `first` symbol, wherever a code and a sign fit."""
    counts, code, number, taken = view(offset(table, SLOTS), np.uint8), prefix, 16, first & 255
    for length in range(taken + 1, SLOT_BITS):
        spare, code = SLOT_BITS - length - 1, code << 1
        for _ in range(counts[length - taken - 1]):
            for sign in range(2):
                slot = _slot(kind, first, code, length, counts[number], sign)
                slots = offset(table, (2 * code + sign) << spare)
                for rest in range(1 << spare):
                    slots[rest] = slot
            code, number = code + 1, number + 1


def fill_table(table: Longs, kind: int) -> int:
    """The slots must be zero, and the counts must fit their lengths."""
    _fill_after(table, kind, 0, 0)
    at = 0
    while at < SLOTS and kind != DC:  # what follows a DC symbol is coded by another table
        slot = table[at]
        spare = max(SLOT_BITS - (slot & 255), 0) if slot else 0
        if spare > 1 and slot >> 8 & 255 != END_OF_BLOCK:
            value = (at >> spare) + (slot >> 48)
            _fill_after(table, kind, slot & 0xFFFF | (value & 0xFFFF) << 16, at >> spare)
        at += 1 << spare
    return 0
