"""Decodes a code-block's coefficients, one bit plane after another (annex D).

A block is scanned in stripes of 4 rows, column by column. Here 8 columns of a stripe make a cell, and what is known of
its coefficients is kept in masks with a bit for each, at the place 6 * column + row. Counting a mask's trailing zeros
then leads straight to the next one that a pass codes. A framed mask has the neighbours around the cell too, and so
starts one column and one row earlier. Shifted by a place, it holds the square of 3 x 3 around that coefficient.
"""

import numpy as np

from imaging_io.compiled.jpeg2000 import mq
from imaging_io.compiled.primitives import Floats, Longs, inlined, offset, on_stack, select, trailing_zeros

_ROW = sum(1 << 6 * column for column in range(10))  # the top row of a framed mask
_FRAME = 7  # how far its bits are shifted
_SQUARE, _CROSS = 0b000111_000111_000111, 0b000010_000101_000010
_LATER_NEIGHBOURS = 0b111_00010  # from a coefficient's place: the one below, and three in the next column

# The masks of a block of up to 64 x 64, with empty cells around it. The first two kinds are framed at the sides.
_LINE = 10
_CELLS = 18 * _LINE
_SIGNIFICANT, _NEGATIVE, _PROPAGATED, _REFINED, _MASKS = range(0, 5 * _CELLS, _CELLS)

_PROPAGATION, _REFINEMENT, _CLEANUP = range(3)  # the passes over a plane
_OF_SIGN, _OF_REFINEMENT, _OF_RUN, _UNIFORM, _CONTEXTS = 9, 14, 17, 18, 19
_FIRST_STATES = np.array([mq.state({0: 4, _OF_RUN: 3, _UNIFORM: 46}.get(one, 0)) for one in range(_CONTEXTS)])


def _significance_context(orientation: int, square: int) -> int:
    """Table D.1. The square has three bits for each of its columns."""
    left, right, middle = square & 7, square >> 3 & 7, square >> 6
    across, upright = (left >> 1 & 1) + (right >> 1 & 1), (middle & 5).bit_count()
    diagonal = (left & 5).bit_count() + (right & 5).bit_count()
    if orientation == 3:
        return min(3 * diagonal + min(across + upright, 2 if diagonal < 2 else 1), 8)
    if orientation == 1:
        across, upright = upright, across
    if across:
        return 8 if across == 2 else 7 if upright else 6 if diagonal else 5
    return 2 + upright if upright else min(diagonal, 2)


def _sign_context(cross: int) -> int:
    """Tables D.2 and D.3: twice the context, plus 1 to flip the bit. A neighbour's bits: significant, negative."""
    left, right, above, below = ((cross >> at & 1) - (cross >> at & 2) for at in (1, 3, 6, 8))
    lean = 3 * max(-1, min(left + right, 1)) + max(-1, min(above + below, 1))
    return 2 * (_OF_SIGN + abs(lean)) + (lean < 0)


_BY_SQUARE = np.array([_significance_context(*divmod(number, 512)) for number in range(4 * 512)], np.uint8)
_BY_CROSS = np.array([_sign_context(cross) for cross in range(1024)], np.uint8)
_TO_END_OF_NEXT_COLUMN = np.array([(1 << place // 6 * 6 + 12) - (2 << place) for place in range(48)])


@inlined
def _framed(cell: Longs) -> int:
    return cell[0] | cell[-_LINE] >> 4 & _ROW | cell[_LINE] << 4 & _ROW << 5


@inlined
def _store(cell: Longs, framed: int) -> None:
    cell[0] = own = framed & _ROW * 0b011110
    cell[-1] |= (own & 63 << 6) << 48
    cell[1] |= own >> 48 & 63


@inlined
def _with_neighbours(framed: int) -> int:
    threes = framed | framed >> 1 | framed >> 2
    return threes | threes >> 12 | framed >> 6 | framed >> 8


@inlined
def _find_significant(
    coder: mq.Coder, states: Longs, cell: Longs, present: int, table: int, is_cleanup: bool, out: tuple
) -> mq.Coder:
    """A cell's significance propagation pass (D.3.1) or its cleanup pass (D.3.4), with the signs (D.3.2)."""
    values, offsets, unit = out
    significant, negative = _framed(offset(cell, _SIGNIFICANT)), _framed(offset(cell, _NEGATIVE))
    near, uncoded = _with_neighbours(significant), present & ~(significant >> _FRAME)
    runs, pending, visited = 0, uncoded & near, 0
    if is_cleanup:  # a whole column with nothing near it takes one decision, at its top row
        uncoded &= ~cell[_PROPAGATED]
        runs = present >> 3 & _ROW & ~(near | near >> 1 | near >> 2 | near >> 3)
        pending = uncoded & ~(runs * 0b1110)
    while pending:
        place, visited, pending = trailing_zeros(pending), visited | pending & -pending, pending & pending - 1
        square, is_run = significant >> place & _SQUARE, runs >> place & 1 == 1
        context = np.int64(_BY_SQUARE[np.uint64(table + ((square | square >> 9) & 511))])
        bit, coder = mq.decide(coder, states, select(is_run, _OF_RUN, context))
        if not bit:
            continue
        if is_run:
            twos, coder = mq.decide(coder, states, _UNIFORM)
            ones, coder = mq.decide(coder, states, _UNIFORM)
            place += 2 * twos + ones
        cross = significant >> place & _CROSS | (negative >> place & _CROSS) << 1
        context = np.int64(_BY_CROSS[(cross | cross >> 10) & 1023])
        bit, coder = mq.decide(coder, states, context >> 1)
        bit ^= context & 1
        significant, negative = significant | 1 << _FRAME << place, negative | bit << _FRAME << place
        values[offsets[place]] = np.float32(3 - 6 * bit) * unit
        reach = _TO_END_OF_NEXT_COLUMN[np.uint64(place)] if is_cleanup else _LATER_NEIGHBOURS << place
        runs, pending = runs & ~reach, pending | reach & uncoded
    cell[_PROPAGATED] = visited
    _store(offset(cell, _SIGNIFICANT), significant)
    _store(offset(cell, _NEGATIVE), negative)
    return coder


@inlined
def _refine(coder: mq.Coder, states: Longs, cell: Longs, present: int, out: tuple) -> mq.Coder:
    """A cell's magnitude refinement pass (D.3.3)."""
    values, offsets, unit = out
    significant, negative, again = _framed(offset(cell, _SIGNIFICANT)), cell[_NEGATIVE] >> _FRAME, cell[_REFINED]
    near = _with_neighbours(significant) & ~again
    cell[_REFINED] = pending = significant >> _FRAME & present & ~cell[_PROPAGATED]
    while pending:
        place, pending = trailing_zeros(pending), pending & pending - 1
        bit, coder = mq.decide(coder, states, _OF_REFINEMENT + (near >> place & 1) + 2 * (again >> place & 1))
        values[offsets[place]] += np.float32(2 * (bit ^ negative >> place & 1) - 1) * unit
    return coder


@inlined
def decode_block(
    words: Longs, passes: int, unit: np.float32, orientation: int, values: Floats, stride: int, width: int, height: int
) -> None:
    """Sets the `values`, all zero so far, to the middle of what their bits leave open (E.1.1.2).

    `unit` is half of what a bit of the first plane is worth.
    """
    masks, states, offsets = on_stack(_MASKS, np.int64), on_stack(_CONTEXTS, np.int64), on_stack(48, np.int64)
    for at in range(_MASKS):
        masks[at] = 0
    for context in range(_CONTEXTS):
        states[context] = _FIRST_STATES[context]
    for place in range(48):
        offsets[place] = place % 6 * stride + place // 6
    coder, kind, table = mq.start(words), _CLEANUP, 512 * orientation
    for _ in range(passes):
        for top in range(0, height, 4):
            rows = _ROW * ((1 << min(height - top, 4)) - 1)
            for left in range(0, width, 8):
                cell = offset(masks, (top // 4 + 1) * _LINE + left // 8 + 1)
                present = rows & (1 << 6 * min(width - left, 8)) - 1
                out = offset(values, top * stride + left), offsets, unit
                if kind == _PROPAGATION:
                    coder = _find_significant(coder, states, cell, present, table, False, out)
                elif kind == _REFINEMENT:
                    coder = _refine(coder, states, cell, present, out)
                else:
                    coder = _find_significant(coder, states, cell, present, table, True, out)
        kind, unit = (_PROPAGATION, unit / np.float32(2)) if kind == _CLEANUP else (kind + 1, unit)
