"""The account of a dataset's inputs: a row per source, as JSON lines for programs and sources.csv for people."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from imaging_io import storage

SOURCES_NAME = "sources.csv"
STATUSES = ("ok", "empty", "skipped", "failed")  # from best to worst
COLUMNS = ("source", "status", "records", "reason", "detail")
_READ_BYTES = 2**16

# COLUMNS, then `stamp` (by which an append recognises the source), then whatever the readers counted or measured.
Row = dict[str, Any]


def write_ledger(path: str, rows: Iterable[Row]) -> None:
    with storage.create(path) as stream:
        encode = json.JSONEncoder(check_circular=False).encode
        for row in rows:
            stream.write(f"{encode(row)}\n".encode())


def read_ledger(path: str) -> Iterator[Row]:
    with storage.open_through(path) as stream:
        while lines := stream.readlines(_READ_BYTES):  # parsed together, which takes half the time
            yield from json.loads(b"[%b]" % b",".join(lines))


def write_sources_csv(stream: BinaryIO, rows: Iterable[Row], extra_columns: Sequence[str]) -> None:
    columns = [*COLUMNS, *extra_columns]
    text = io.TextIOWrapper(stream, encoding="utf-8", errors="backslashreplace", newline="")
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows(map(as_cell, map(row.get, columns)) for row in rows)
    text.detach()  # flushes, and leaves closing to the caller


def as_cell(cell: Any) -> Any:
    """Keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
