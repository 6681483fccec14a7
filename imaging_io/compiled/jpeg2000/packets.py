"""Reads a packet's header (B.10), in a stream of one layer and one precinct: so each block is named at most once."""

import numpy as np

from imaging_io.compiled.jpeg2000.header import MAX_SIDE, MIN_BLOCK
from imaging_io.compiled.jpeg2000.plan import BAND, HEIGHT, PLANES, WIDTH
from imaging_io.compiled.primitives import Bytes, Ints, Longs, inlined, leading_zeros, offset, on_stack

_MAX_BLOCKS = (MAX_SIDE // 2 // MIN_BLOCK) ** 2  # in a band
_NODES = 2 * _MAX_BLOCKS
BLOCK = 6  # numbers: its band within the packet, its left and top, its missing planes, passes and bytes
BLOCK_LIST = 3 * _MAX_BLOCKS * BLOCK
_FIELDS_OF_PASSES = np.array([1, 1, 2, 5, 7])  # in bits
_AT, _END, _BYTE, _UNREAD = range(4)  # what a reader holds


@inlined
def _bits(data: Bytes, reader: Longs, count: int) -> int:
    """Zeros past the end. The byte after an FF has seven (B.10.1)."""
    value = 0
    for _ in range(count):
        if not reader[_UNREAD]:
            reader[_UNREAD] = 7 if reader[_BYTE] == 0xFF else 8
            reader[_BYTE] = data[reader[_AT]] if reader[_AT] < reader[_END] else 0
            reader[_AT] += 1
        reader[_UNREAD] -= 1
        value = value << 1 | reader[_BYTE] >> reader[_UNREAD] & 1
    return value


@inlined
def _tag(data: Bytes, reader: Longs, tree: Ints, depth: int, column: int, row: int, limit: int) -> int:
    """A leaf of a tag tree, or the limit if that is less (B.10.2). A node is twice its least value, plus 1 if known."""
    least = 0
    for level in range(depth + 1):
        node = ((1 << level) + (row >> depth - level) << level) + (column >> depth - level)
        least, is_known = max(least, tree[node] >> 1), tree[node] & 1
        while least < limit and not is_known:
            is_known = _bits(data, reader, 1)
            least += 1 - is_known
        tree[node] = least << 1 | is_known
    return least


@inlined
def _passes(data: Bytes, reader: Longs) -> int:
    """Table B.4: each field that is all ones is followed by another."""
    passes = 1
    for width in _FIELDS_OF_PASSES:
        field = _bits(data, reader, width)
        passes += field
        if field < (1 << width) - 1:
            break
    return passes


@inlined
def read_header(
    data: Bytes, at: int, end: int, bands: Longs, count: int, block_size: tuple[int, int], blocks: Ints
) -> tuple[int, int]:
    """Lists the blocks of `count` bands. Returns how many, and where their data starts: past the end if damaged."""
    reader, included, missing = on_stack(4, np.int64), on_stack(_NODES, np.int32), on_stack(_NODES, np.int32)
    reader[_AT], reader[_END], reader[_BYTE], reader[_UNREAD] = at, end, 0, 0
    found, is_filled = 0, _bits(data, reader, 1)
    for number in range(count * is_filled):
        band = offset(bands, number * BAND)
        columns, rows = -(-band[WIDTH] // block_size[0]), -(-band[HEIGHT] // block_size[1])
        depth = 63 - leading_zeros(2 * max(columns, rows) - 1)
        for node in range(2 << 2 * depth):
            included[node] = missing[node] = 0
        for index in range(rows * columns):
            row, column = divmod(index, columns)
            if _tag(data, reader, included, depth, column, row, 1):
                continue
            skipped = _tag(data, reader, missing, depth, column, row, band[PLANES])
            passes, width = _passes(data, reader), 3
            while _bits(data, reader, 1):  # B.10.7.1
                width += 1
            if passes > 3 * (band[PLANES] - skipped) - 2 or width > 24:
                return 0, end + 1
            block, found = offset(blocks, found * BLOCK), found + 1
            block[0], block[1], block[2] = number, column * block_size[0], row * block_size[1]
            block[3], block[4], block[5] = skipped, passes, _bits(data, reader, width + 63 - leading_zeros(passes))
    return found, reader[_AT] + (reader[_BYTE] == 0xFF)
