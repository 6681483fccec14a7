"""The account of a dataset's inputs: a row per source, as JSON lines for programs and sources.csv for people."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, BinaryIO

from imaging_io import storage

SOURCES_NAME = "sources.csv"
STATUSES = ("ok", "empty", "skipped", "failed")  # from best to worst
COLUMNS = ("source", "status", "records", "reason", "detail")
_READ_BYTES = 2**16
_LINE_END = csv.excel.lineterminator

# COLUMNS, then `stamp` (by which an append recognises the source), then whatever the readers counted or measured.
Row = dict[str, Any]


def write_ledger(path: str, rows: Iterable[Row]) -> None:
    with storage.create(path) as stream:
        encode = json.JSONEncoder(check_circular=False).encode
        for row in rows:
            stream.write(f"{encode(row)}\n".encode())


def join_ledgers(path: str, pieces: Sequence[str]) -> None:
    with storage.create(path) as stream:
        for data in storage.map_requests(storage.read_bytes, pieces, path, storage.LARGE_REQUESTS):
            stream.write(data)


def read_ledger(path: str) -> Iterator[Row]:
    with storage.open_through(path) as stream:
        while lines := stream.readlines(_READ_BYTES):
            yield from json.loads(b"[%b]" % b",".join(lines))  # together, which takes half the time


def csv_pieces(*columns: Sequence[Any]) -> list[str]:
    """For each row, these columns' cells as CSV, each after a comma. Pieces can be joined into longer rows."""
    lines: list[str] = []
    rows = zip([None] * len(columns[0]), *map(_as_cells, columns), strict=True)
    csv.writer(SimpleNamespace(write=lines.append)).writerows(rows)
    return [line.removesuffix(_LINE_END) for line in lines]


def write_sources_csv(stream: BinaryIO, names: Sequence[str], blocks: Iterable[Iterable[Sequence[str]]]) -> None:
    """Each block has some rows, as `csv_pieces` from left to right."""
    for pieces in itertools.chain([[csv_pieces(*([name] for name in names))]], blocks):
        lines = ["".join(row)[1:] for row in zip(*pieces, strict=True)]
        stream.write(_LINE_END.join([*lines, ""]).encode(errors="backslashreplace"))


def _as_cells(column: Sequence[Any]) -> Iterable[Any]:
    texts = {cell for cell in column if isinstance(cell, str)}
    return column if all(as_cell(text) is text for text in texts) else map(as_cell, column)


def as_cell(cell: Any) -> Any:
    """Keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
