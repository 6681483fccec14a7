"""The rows of a delimited table. The one reader behind label tables and PCA's tables.

Cells are read as text, so that an id such as 007 survives; imaging_io.tables.cells makes numbers of them.
No message quotes a row, since it may name a patient.
"""

import codecs
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.tables.cells import is_number
from imaging_io.tables.layout import TableLayout, wrong_encoding

_BLOCK_BYTES = 2**20


class TextBlock(NamedTuple):
    cells: pa.RecordBatch  # text without the spaces around it, but for the numbers that were asked for
    rows: np.ndarray  # the number of each row in the file; blank rows are left out
    stored_as: Sequence[np.ndarray] = ()  # for each column of a workbook or Parquet, its cells' types


class TableFile(NamedTuple):
    layout: TableLayout
    blocks: Callable[[TableLayout], Iterator[TextBlock]]  # takes the layout, whose columns may have been renamed
    notes: tuple[str, ...] = ()  # for the summary, and for a refusal that the choice of sheet may explain


def read_blocks(layout: TableLayout, numeric: Collection[str] = ()) -> Iterator[TextBlock]:
    """The table, a block at a time, in constant memory. Blank rows and repeats of the header are left out.

    The `numeric` columns come as float64 in each block where all their cells are plain numbers, which is quicker.
    """
    row = layout.first_row
    for data in _row_aligned_bytes(layout):
        _check_utf8(layout, data, row)
        block, count = _parse_plain_block(layout, data, row, numeric) or _parse_block(layout, data, row)
        row += count
        if len(block.rows):
            yield block


def cut_table(layout: TableLayout, piece_bytes: int) -> Iterator[TableLayout]:
    """Pieces of whole rows that workers can read on their own. Looks at every byte, but parses no cell."""
    piece, end, row = layout, layout.offset, layout.first_row
    for data in _row_aligned_bytes(layout):
        end, row = end + len(data), row + _count_rows(data, layout.delimiter)
        if end - piece.offset >= piece_bytes:
            yield replace(piece, end=end)
            piece = replace(layout, offset=end, first_row=row)
    if end > piece.offset:
        yield piece


@contextlib.contextmanager
def _utf8_data(layout: TableLayout) -> Iterator[Any]:
    """A stream of the file's text in UTF-8, from the first row of data."""
    with storage.open_read(layout.path) as stream:
        if codecs.lookup(layout.encoding or "utf-8").name == "utf-8":
            stream.seek(layout.offset)
            yield stream
            return
        try:
            text = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), layout.encoding, "utf-8")
            text.read(layout.offset)
            yield text
        except UnicodeError:
            raise wrong_encoding(layout.path, layout.encoding) from None


def _row_aligned_bytes(layout: TableLayout) -> Iterator[bytes]:
    """The data in pieces that end with a row. Arrow's own streaming reader reads ahead without bound."""
    with _utf8_data(layout) as stream:
        data, left = b"", layout.end - layout.offset
        while more := stream.read(min(_BLOCK_BYTES, left)):
            data, left = data + more, left - len(more)
            end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r", 0, -1) + 1)
            if end and not _ends_inside_quotes(data[:end], layout.delimiter):
                yield data[:end]
                data = data[end:]
            elif len(data) > 4 * _BLOCK_BYTES:
                break
        if more or _ends_inside_quotes(data, layout.delimiter):
            raise UsageError(f"{layout.path} has a quote that is never closed, or a row of over 4 MB. Mend that row.")
        if data:
            yield data + b"\n"


def _quote_edges(data: bytes, delimiter: str) -> Sequence[int] | np.ndarray:
    """Where quoted stretches open and close, in turn. Only a cell's start opens one; other quotes mean inches."""
    if b'"' not in data:
        return []
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    starts_cell = np.isin(codes[quotes - 1], list(f"\r\n{delimiter}".encode())) | (quotes == 0)
    # A doubled quote closes and opens again.
    if (starts_cell | (np.diff(quotes, prepend=-2) == 1))[::2].all():
        return quotes
    edges: list[int] = []
    for at, opens in zip(quotes.tolist(), starts_cell.tolist(), strict=True):
        if len(edges) % 2 or opens or edges[-1:] == [at - 1]:
            edges.append(at)
    return edges


def _ends_inside_quotes(data: bytes, delimiter: str) -> bool:
    return len(_quote_edges(data, delimiter)) % 2 == 1


def _count_rows(data: bytes, delimiter: str) -> int:
    edges, codes = _quote_edges(data, delimiter), np.frombuffer(data, np.uint8)
    counts = (np.count_nonzero(np.searchsorted(edges, np.flatnonzero(codes == end)) % 2 == 0) for end in b"\n\r")
    return int(next(filter(None, counts), 0))


def _check_utf8(layout: TableLayout, data: bytes, first_row: int) -> None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        line = first_row + data.count(b"\n", 0, error.start)
        raise wrong_encoding(layout.path, layout.encoding, f", near row {line}") from None


def _read_cells(
    layout: TableLayout, data: bytes, numeric: Collection[str], on_uneven: Callable[[Any], str] | None
) -> list[pa.Array]:
    types = dict.fromkeys(layout.columns, pa.string()) | dict.fromkeys(numeric, pa.float64())
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=layout.columns, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_uneven
        ),
        pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False, null_values=[]),
    )
    quotes_follow_spaces = b'"' in data and f'{layout.delimiter} "'.encode() in data

    def tidy(text: pa.Array) -> pa.Array:
        text = pc.utf8_trim_whitespace(text)
        # After a space, Arrow takes quotes for part of the cell.
        return pc.replace_substring_regex(text, '^"(.*)"$', r"\1") if quotes_follow_spaces else text

    columns = (column.combine_chunks() for column in table.columns)
    return [tidy(column) if column.type == pa.string() else column for column in columns]


def _parse_plain_block(
    layout: TableLayout, data: bytes, first_row: int, numeric: Collection[str]
) -> tuple[TextBlock, int] | None:
    """None unless every row has a finite number in each of those columns, and so is neither blank nor a header."""
    if all(map(is_number, numeric)):
        return None
    try:
        batch = pa.record_batch(_read_cells(layout, data, numeric, None), names=layout.columns)
    except pa.ArrowInvalid:
        return None
    if not all(np.isfinite(batch[name].to_numpy()).all() for name in numeric):
        return None
    return TextBlock(batch, first_row + np.arange(len(batch))), len(batch)


def _parse_block(layout: TableLayout, data: bytes, first_row: int) -> tuple[TextBlock, int]:
    """The rows in these bytes, and their count with the blank ones."""
    uneven: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    cells = _read_cells(layout, data, (), set_aside)
    for row in uneven:
        if row.text.replace(layout.delimiter, "").strip():
            raise UsageError(
                f"{layout.path}, row {first_row + row.number - 1}, has {row.actual_columns} cell(s) where the table "
                f"has {row.expected_columns} columns. Mend or delete that row; a cell that holds "
                f"{layout.delimiter!r} must be in quotes."
            )
    count = len(cells[0]) + len(uneven)
    rows = first_row + np.delete(np.arange(count), [row.number - 1 for row in uneven])
    return data_block(layout, cells, rows), count


def data_block(
    layout: TableLayout, cells: Sequence[pa.Array], rows: np.ndarray, stored_as: Sequence[np.ndarray] = ()
) -> TextBlock:
    """These columns of text, without blank rows and repeats of the header."""
    drop = _rows_equal(cells, [""] * len(cells))
    if layout.has_header and len(cells) > 1:
        drop |= _rows_equal(cells, ["" if name in layout.unnamed else name for name in layout.columns])
    batch = pa.record_batch(list(cells), names=layout.columns)
    return TextBlock(batch.filter(~drop) if drop.any() else batch, rows[~drop], [types[~drop] for types in stored_as])


def _rows_equal(cells: Sequence[pa.Array], values: list[str]) -> np.ndarray:
    equal = np.ones(len(cells[0]), bool)
    for column, value in zip(cells, values, strict=True):
        if equal.any():
            equal &= pc.equal(column, value).to_numpy(zero_copy_only=False)
    return equal
