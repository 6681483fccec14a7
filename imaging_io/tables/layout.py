"""Finds the table in a file as people save it: its delimiter, its header, and its first row.

No message quotes a row, since it may name a patient.
"""

import codecs
import csv
import io
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.names import loose
from imaging_io.tables.cells import is_missing, is_number

# On a tie the earlier wins: a table with semicolons may also have a decimal comma in every row.
_DELIMITERS = "\t;|,"
_HEAD_BYTES = 2 * 2**20
SAMPLE_ROWS = 200
SAVE_AS = "Save it as CSV UTF-8."
WORKBOOK_MARKS, PARQUET_MARK = (b"PK\3\4", b"\xd0\xcf\x11\xe0"), b"PAR1"  # the first bytes of such files
NO_DELIMITER = "\t"  # for files that have none: as with tabs, a comma in a cell may be a decimal mark


@dataclass(frozen=True)
class TableLayout:
    """Where a table lies in its file. Rows count from 1, as a spreadsheet shows them."""

    path: str
    delimiter: str
    columns: tuple[str, ...]
    unnamed: frozenset[str]  # columns with no header cell, which are called column_1, column_2...
    padding: int  # how many columns at the right are empty, in the first rows at least
    has_header: bool
    first_row: int  # of the data
    offset: int  # of that row, in bytes
    end: int = sys.maxsize  # in bytes; less where the table is cut up for workers
    encoding: str | None = None  # `offset` and `end` count the text as UTF-8; None where no flag can name another


def inspect_table(
    path: str, expected: Collection[str] = (), header: bool | None = None, encoding: str | None = None
) -> TableLayout:
    """Finds the delimiter and the header of a text file. A first row that holds an `expected` name is a header."""
    lines, mark = _first_lines(path, encoding)
    try:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(_parse(lines, candidate)[0], candidate))
        rows, starts = _parse(lines, delimiter)
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV table ({error}). Look for a quote that is never closed.") from None
    if not any(map(any, rows)):
        raise UsageError(f"{path} is empty. Give a table with a header and at least one row.")
    layout = find_layout(path, rows, expected, header)
    offset = mark + len("".join(lines[: starts[layout.first_row - 1]]).encode())
    return replace(layout, delimiter=delimiter, offset=offset, encoding=encoding)


def find_layout(path: str, rows: list[list[str]], expected: Collection[str], header: bool | None = None) -> TableLayout:
    """Finds the header and the data among the first rows of a text file or a sheet."""
    top = _skip_titles(rows)
    if header is None:
        header = bool({*map(loose, expected)} & {*map(loose, rows[top])}) or not _is_data(rows[top], rows[top + 1 :])
    if header:
        names, first = [" ".join(cell.split()) for cell in rows[top]], top + 1
        if any(cell.startswith("CDE_ID:") for row in rows[top + 2 : top + 3] for cell in row):
            first += 2  # TCGA's clinical files have three header rows
    else:
        names, first = [""] * len(rows[top]), top
        # A blank or half-filled row just above may be data, and whoever counts rows must see it.
        while first and _may_be_data(rows[first - 1], rows[top:]):
            first -= 1
    below = [len(row) for row in rows[first:] if any(row)]
    if below and min(below) > len(names) and not any(any(row[len(names) :]) for row in rows[first:]):
        names += [""] * (min(below) - len(names))  # every row but the header ends in a delimiter
    columns = tuple(name or f"column_{number}" for number, name in enumerate(names, 1))
    check_distinct(path, columns)
    used = max(number for row in rows[top:] for number, cell in enumerate(row, 1) if cell)
    padding = max(len(columns) - used, 0)
    return TableLayout(path, NO_DELIMITER, columns, frozenset(columns) - {*names}, padding, header, first + 1, 0)


def check_distinct(path: str, columns: Sequence[str]) -> None:
    for name, count in Counter(columns).items():
        if count > 1:
            raise UsageError(f"{path} has {count} columns named {name}. Rename or delete all but one.")


def first_bytes(path: str, count: int) -> bytes:
    if storage.stat(path) is None:
        raise UsageError(f"There is no file {path}. Check the path of the table.")
    try:
        return storage.read_ranges(path, [(0, count)])[0]
    except PermissionError:
        raise UsageError(f"{path} may not be read. Check its permissions.") from None


def wrong_encoding(path: str, encoding: str | None, where: str = "", is_wide: bool = False) -> UsageError:
    """`is_wide` says that the text has many zero bytes, as UTF-16 has in every Latin letter."""
    if encoding is None:
        return UsageError(f"{path} is not UTF-8 text{where}. {SAVE_AS}")
    likely = "utf-16" if is_wide else "cp1252"
    if codecs.lookup(encoding).name == likely:
        likely = "utf-16-le" if is_wide else "utf-8"
    return UsageError(
        f"{path} is not {encoding.upper()} text{where}. Name its encoding, most likely with "
        f"--labels_encoding={likely}, or save it as CSV UTF-8."
    )


def _first_lines(path: str, encoding: str | None) -> tuple[list[str], int]:
    """The lines that the file starts with, and the length in UTF-8 of its byte order mark."""
    head = first_bytes(path, _HEAD_BYTES)
    if head.startswith((*WORKBOOK_MARKS, PARQUET_MARK, b"\x1f\x8b")):
        raise UsageError(f"{path} is a workbook or a compressed file, not a text table. {SAVE_AS}")
    is_wide = head.count(0) > len(head) / 10
    try:
        marked = codecs.getincrementaldecoder(encoding or "utf-8")().decode(head)
    except UnicodeError:
        raise wrong_encoding(path, encoding, is_wide=is_wide) from None
    if "\0" in marked and is_wide:
        raise wrong_encoding(path, encoding, is_wide=True)
    if "\0" in marked:
        raise UsageError(f"{path} holds a zero byte, so it is damaged or is not text. {SAVE_AS}")
    text = marked.removeprefix("\N{BYTE ORDER MARK}")
    lines = io.StringIO(text, newline="").readlines()
    if len(head) == _HEAD_BYTES and len(lines) > 1:
        lines.pop()  # cut short
    return lines, len(codecs.BOM_UTF8) * (len(text) < len(marked))


def _parse(lines: list[str], delimiter: str) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the line on which each starts (and the last one ends)."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, starts = [], [0]
    try:
        for _, row in zip(range(SAMPLE_ROWS), reader, strict=False):
            rows.append([cell.strip() for cell in row])
            starts.append(reader.line_num)
    except csv.Error:
        if delimiter == _DELIMITERS[-1] and not rows:
            raise  # under a wrong delimiter, a wide row is one overlong cell
    return rows, starts


def _fit(rows: list[list[str]], delimiter: str) -> float:
    """How many rows this delimiter cuts into one same number of cells."""
    widths = Counter(len(row) for row in rows if any(row))
    agreeing = max((count for width, count in widths.items() if width > 1), default=0)
    if 2 * agreeing < widths.total() or not agreeing:
        return 0.5 * (delimiter == ",")  # a single column
    return agreeing


def _skip_titles(rows: list[list[str]]) -> int:
    """The first row that fills most of the columns in use."""
    filled = [row for row in rows if any(row)]
    counts = Counter(sum(map(bool, row)) for row in filled)
    usual = max(counts, key=lambda count: (counts[count], count))
    width = Counter(map(len, reversed(filled))).most_common(1)[0][0]
    # One such row may be a header, as in #id,grade; several are comments, as in cBioPortal's files.
    commented = len(filled) > 2 and all(row[0].startswith("#") for row in filled[:2]) and filled[-1][0][:1] != "#"
    for number, row in enumerate(rows):
        count = sum(map(bool, row))
        if not count or (commented and row[0].startswith("#")):
            continue
        above_index = len(row) == width and not row[0] and count == width - 1  # as pandas and R write it
        if above_index or (2 * count > usual and count >= min(2, width) and 2 * len(row) > width):
            return number
    return rows.index(filled[0])


def _may_be_data(row: list[str], below: list[list[str]]) -> bool:
    """Whether a sparse row above a table with no header fits its columns. A title taken for a row costs no label."""
    words = [column for column, cell in enumerate(row) if not is_missing(cell) and not is_number(cell)]
    if words and (len(row) != len(below[0]) or row[0].startswith("#")):
        return False
    return not any(_holds_numbers(_filled(below, column)) for column in words)


def _filled(rows: list[list[str]], column: int) -> list[str]:
    return [row[column] for row in rows if column < len(row) and not is_missing(row[column])]


def _holds_numbers(cells: list[str]) -> bool:
    return bool(cells) and all(map(is_number, cells))


def _is_data(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a table's first row looks like the rows below it."""
    numbers = [cell for cell in first if is_number(cell)]
    if len(numbers) > 2 and numbers == [str(number) for number in range(len(numbers))]:
        return False  # pandas numbers the columns of a bare array
    alike, others = bool(numbers), [row for row in rest if row != first]
    for column, cell in enumerate(first):
        below = _filled(others, column)
        if not is_missing(cell) and not is_number(cell) and _holds_numbers(below):
            return False
        alike |= cell in below
    # In a single column, a repeat of the first row is a value that recurs and not a second header.
    return alike or (len(first) == 1 and first in rest)
