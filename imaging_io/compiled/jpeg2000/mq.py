"""The MQ arithmetic decoder (annex C), which gives one bit at a time and learns how likely each context makes it."""

import numpy as np

from imaging_io.compiled.primitives import Bytes, Longs, inlined, leading_zeros, offset, rarely, select

# The registers A and C, moved up to the top of 64 bits; how many bits C holds below its upper 16; and the next word.
Coder = tuple[np.uint64, np.uint64, int, Longs]

# Table C.2. For each index: the share of the interval that the unlikely bit gets, and the index after either bit.
_SHARES = [
    *(0x5601, 0x3401, 0x1801, 0x0AC1, 0x0521, 0x0221, 0x5601, 0x5401, 0x4801, 0x3801, 0x3001, 0x2401, 0x1C01, 0x1601),
    *(0x5601, 0x5401, 0x5101, 0x4801, 0x3801, 0x3401, 0x3001, 0x2801, 0x2401, 0x2201, 0x1C01, 0x1801, 0x1601, 0x1401),
    *(0x1201, 0x1101, 0x0AC1, 0x09C1, 0x08A1, 0x0521, 0x0441, 0x02A1, 0x0221, 0x0141, 0x0111, 0x0085, 0x0049, 0x0025),
    *(0x0015, 0x0009, 0x0005, 0x0001, 0x5601),
]
_AFTER_LIKELY = [1, 2, 3, 4, 5, 38, *range(7, 14), 29, *range(15, 46), 45, 46]
_AFTER_UNLIKELY = [1, 6, 9, 12, 29, 33, 6, 14, 14, 14, 17, 18, 20, 21, 14, 14, *range(15, 20), *range(19, 44), 46]
_SWITCHES = (0, 6, 14)  # where the unlikely bit becomes the likely one
_ENDLESS_ONES = -1 << 33 | 0xFFFFFFFF  # the last word, which is read again and again (C.3.4)


def state(index: int, likely: int = 0) -> int:
    """All that a context has learnt."""
    return index << 17 | likely << 16 | _SHARES[index]


# Both states that may follow one, so that they can be fetched before the bit is known.
_FOLLOWING = np.array(
    [
        state(_AFTER_LIKELY[index], likely) | state(_AFTER_UNLIKELY[index], likely ^ (index in _SWITCHES)) << 32
        for index in range(len(_SHARES))
        for likely in (0, 1)
    ]
)


@inlined
def unstuff(data: Bytes, length: int, words: Longs) -> bool:
    """Packs the coded bits into at most `length // 4 + 2` words of 32. False if there is a marker among them.

    The byte after an FF has seven bits. Its eighth is a carry, which may make a word's 33rd.
    """
    held = count = last = 0
    for at in range(length):
        byte, width = data[at], 7 if last == 0xFF else 8
        if last == 0xFF and byte > 0x8F:
            return False
        held, count, last = (held << width) + byte, count + width, byte
        if count >= 32:
            count -= 32
            words[0] = held >> count
            held, words = held & (1 << count) - 1, offset(words, 1)
    words[0], words[1] = (held + 1 << 32 - count) - 1, _ENDLESS_ONES
    return True


@inlined
def start(words: Longs) -> Coder:
    return np.uint64(1 << 63), np.uint64(words[0] << 31), 17, offset(words, 1)


@inlined
def decide(coder: Coder, states: Longs, context: int) -> tuple[int, Coder]:
    """The next bit (C.3.2). Coded data is as good as random, so no branch depends on it but the rare refill."""
    interval, code, spare, words = coder
    now = states[context]
    share, following = np.uint64(now << 48), _FOLLOWING[np.uint64(now >> 16)]
    rest = interval - share
    is_lower = code < share
    is_unlikely = is_lower != (rest < share)  # the smaller part of the interval is always the unlikely bit's
    interval, code = select(is_lower, share, rest), select(is_lower, code, code - share)
    shift = leading_zeros(interval)
    states[context] = select(is_unlikely, following >> 32, select(shift == 0, now, following & 0xFFFFFFFF))
    interval, code, spare = interval << np.uint64(shift), code << np.uint64(shift), spare - shift
    if rarely(spare < 0):
        code += np.uint64((words[0] & 0x1FFFFFFFF) << 16 - spare)
        words, spare = offset(words, words[0] >= 0), spare + 32
    return now >> 16 & 1 ^ is_unlikely, (interval, code, spare, words)
