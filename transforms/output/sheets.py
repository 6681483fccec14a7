"""The ledger's rows by column, which is how the commit counts and copies a million of them on its one worker."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from imaging_io.dataset.ledger import COLUMNS, Row, csv_pieces, read_ledger
from transforms.core.packed import Packed
from transforms.core.previews import preview_name

_ROWS = 4096


class Sheet:
    """Some rows, without their stamps. Each column stays compressed until it is asked for."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.names = [name for name in dict.fromkeys(itertools.chain.from_iterable(rows)) if name != "stamp"]
        self._length = len(rows)
        columns = {name: [row.get(name) for row in rows] for name in (*COLUMNS, *self.names)}
        self._columns = {name: Packed(columns[name]) for name in self.names}
        # Only the commit knows all the columns of sources.csv, but the parts can spell their cells.
        self._csv_start = Packed(csv_pieces(*map(columns.pop, COLUMNS)))
        self._csv_others = {name: Packed(csv_pieces(cells)) for name, cells in columns.items()}
        self.preview_names = Packed([preview_name(row.get("moved_from") or row["source"]) for row in rows])

    def column(self, name: str) -> list[Any]:
        """With None for each row that lacks it."""
        return self._columns[name].unpack() if name in self._columns else [None] * self._length

    def as_csv(self, names: Sequence[str]) -> Iterator[list[str]]:
        """The `csv_pieces` for these columns, which begin with COLUMNS."""
        yield self._csv_start.unpack()
        for name in names[len(COLUMNS) :]:
            yield self._csv_others[name].unpack() if name in self._csv_others else [","] * self._length

    def rows(self, numbers: Sequence[int]) -> list[Row]:
        columns = {name: self.column(name) for name in self.names} if numbers else {}
        return [{name: cells[at] for name, cells in columns.items() if cells[at] is not None} for at in numbers]


def read_sheets(ledger: str) -> list[Sheet]:
    return list(sheets_of(read_ledger(ledger)))


def sheets_of(rows: Iterable[Row]) -> Iterator[Sheet]:
    rows = iter(rows)
    while some := list(itertools.islice(rows, _ROWS)):
        yield Sheet(some)
