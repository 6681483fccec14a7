"""Opens each file of a label table with the reader for its format: delimited text, a workbook or Parquet."""

from collections.abc import Collection, Iterator, Sequence

from imaging_io.errors import UsageError
from imaging_io.tables.layout import PARQUET_MARK, WORKBOOK_MARKS, first_bytes, inspect_table
from imaging_io.tables.rows import TableFile, read_blocks


def is_workbook(path: str) -> bool:
    return first_bytes(path, 4) in WORKBOOK_MARKS


def open_tables(
    paths: Sequence[str], sheets: Sequence[str], encodings: Sequence[str], expected: Collection[str]
) -> list[TableFile]:
    """`sheets` go to the workbooks in turn, and `encodings` to the text files. A single one serves them all."""
    marks = [first_bytes(path, 4) for path in paths]
    workbooks = sum(mark in WORKBOOK_MARKS for mark in marks)
    sheets = [",".join(sheets)] if sheets and workbooks == 1 else sheets  # a sheet's name may hold a comma
    next_sheet = _one_each(sheets, workbooks, "--labels_sheet", "workbook")
    texts = len(paths) - workbooks - marks.count(PARQUET_MARK)
    next_encoding = _one_each(encodings, texts, "--labels_encoding", "text table")
    files = []
    for path, mark in zip(paths, marks, strict=True):
        if mark in WORKBOOK_MARKS:
            from imaging_io.tables.workbook import open_workbook

            files.append(open_workbook(path, next(next_sheet, None), expected))
        elif mark == PARQUET_MARK:
            from imaging_io.tables.parquet import inspect_parquet, parquet_blocks

            files.append(TableFile(inspect_parquet(path), parquet_blocks))
        else:
            files.append(TableFile(inspect_table(path, expected, encoding=next(next_encoding, "utf-8")), read_blocks))
    return files


def _one_each(values: Sequence[str], count: int, flag: str, noun: str) -> Iterator[str]:
    if values and (not count or len(values) not in (1, count)):
        remedy = f"Give one for each {noun}, in order" if count else "Leave it out"
        raise UsageError(f"{flag} has {len(values)} value(s), but --labels_csv names {count} {noun}(s). {remedy}.")
    return iter([*values] * count if len(values) == 1 else values)
