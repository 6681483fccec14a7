"""A sheet of an Excel or OpenDocument workbook, as a table of text."""

import datetime
import functools
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.names import find_column
from imaging_io.tables.layout import SAMPLE_ROWS, SAVE_AS, TableLayout, find_layout
from imaging_io.tables.rows import TableFile, TextBlock, data_block
from imaging_io.tables.typed_cells import TEXT, as_text

_ARROW_TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64()}
_SPELLINGS: dict[type, Callable[[Any], str]] = {
    CellError: lambda error: error.value,
    bool: lambda flag: str(flag).upper(),
    datetime.timedelta: str,
}
_EMPTY = type(None)


def open_workbook(path: str, sheet: str | None, expected: Collection[str]) -> TableFile:
    """The named sheet, or else the first one that is not hidden. Its header is found as a text file's is."""
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(storage.read_bytes(path))) as workbook:
            name = _sheet_name(workbook, path, sheet)
            rows, others = _read_rows(workbook, name), [one for one in workbook.sheet_names if one != name]
    except PasswordError:
        raise UsageError(f"{path} is locked with a password. Save a copy without one.") from None
    except CalamineError as error:
        if "limit exceeded" in str(error):
            raise UsageError(
                f"{path} spans over 100 million cells. Delete the stray ones far from the table."
            ) from None
        raise UsageError(f"{path} is a damaged workbook, or an archive of other files ({error}). {SAVE_AS}") from None
    head = [_column_text(cells)[0].to_pylist() for cells in zip(*rows[:SAMPLE_ROWS], strict=True)]
    if not any(map(any, head)):
        raise UsageError(f"The sheet {name} of {path} is empty. Name another with --labels_sheet.")
    layout = find_layout(path, [list(row) for row in zip(*head, strict=True)], expected)
    note = f"The sheet {name} of {path} was read; --labels_sheet can name another: {', '.join(others)}."
    blocks = functools.partial(_blocks, rows[layout.first_row - 1 :])
    return TableFile(layout, blocks, (note,) if others and not sheet else ())


def _sheet_name(workbook: CalamineWorkbook, path: str, wanted: str | None) -> str:
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    shown = (sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible)
    if (name := find_column(wanted, names) if wanted else next(shown, None)) is None:
        raise UsageError(f"{path} has no sheet {wanted or 'on show'}. Give --labels_sheet one of: {', '.join(names)}.")
    return name


def _read_rows(workbook: CalamineWorkbook, name: str) -> list[list[Any]]:
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet, merged = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    # A cell that is merged downwards, as a patient's id over that patient's slides, is stored in its first row only.
    for (top, left), (bottom, right) in merged:
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


def _blocks(rows: list[list[Any]], layout: TableLayout) -> Iterator[TextBlock]:
    if rows:
        text, stored_as = zip(*map(_column_text, np.array(rows, object).T.tolist()), strict=True)
        yield data_block(layout, text, layout.first_row + np.arange(len(rows)), stored_as)


def _column_text(cells: Sequence[Any]) -> tuple[pa.Array, np.ndarray]:
    """As `as_text`, for cells of any types. Those of one type are converted together, which is far quicker."""
    types = set(map(type, cells)) - {_EMPTY}
    text, stored_as = pa.nulls(len(cells), pa.string()), np.full(len(cells), TEXT, np.uint8)
    for kind in types:
        own = cells if len(types) == 1 else [cell if type(cell) is kind else None for cell in cells]
        if spell := _SPELLINGS.get(kind):
            own = [None if cell is None else spell(cell) for cell in own]
        part, stored = as_text(pa.array(own, _ARROW_TYPES.get(kind)))
        text = pc.coalesce(text, part)
        stored_as = np.where(part.is_valid().to_numpy(zero_copy_only=False), stored, stored_as)
    return text.fill_null(""), stored_as
