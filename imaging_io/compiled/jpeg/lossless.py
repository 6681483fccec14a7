"""Lossless JPEG of one component, each value predicted from the one to its left (annex H)."""

from imaging_io.compiled.jpeg.huffman import END_OF_IMAGE, fill_table, look_up, unstuff
from imaging_io.compiled.jpeg.layout import LOSSLESS
from imaging_io.compiled.primitives import Bytes, Longs, Shorts, inlined, offset

__all__ = ["decode", "fill_table"]

_PADDING = 16  # bits: some encoders fill up a word, or add a byte


def decode(
    data: Bytes, start: int, size: int, coded: Bytes, out: Shorts, rows: int, columns: int, table: Longs, precision: int
) -> int:
    """Returns whether the coded data ends where the image does. `out` has room for one value more."""
    end, marker = unstuff(data, start, size, coded)
    bit, bits, first_bits, done, total = 0, 0, 0, 0, 0
    while done < rows * columns:
        symbols, bit = look_up(table, LOSSLESS, coded, bit, bits), bit + bits
        first_bits, _, first_value, bits, advance, value = symbols
        if not bits or bit > end:
            return False
        out[done] = total + first_value
        total, done = total + first_value + value, done + advance
        out[done - 1] = total
    bit += first_bits if done > rows * columns else bits
    _start_rows_from_above(out, rows, columns, 1 << precision - 1)
    return 0 <= end - bit <= _PADDING and data[marker] == END_OF_IMAGE


@inlined
def _start_rows_from_above(out: Shorts, rows: int, columns: int, grey: int) -> None:
    """`out` holds running totals. A row's first value is predicted from the one above it instead (H.1.2.1)."""
    above, total = grey, 0
    for number in range(rows):
        row = offset(out, number * columns)
        change, total = above - total, row[columns - 1]
        for column in range(columns):
            row[column] += change
        above = row[0]
