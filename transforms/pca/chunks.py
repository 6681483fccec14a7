"""Rows of features, as they flow between the PCA transforms: not the numbers, but where to read them.

The fit and the projection each read a chunk for themselves, so no row ever crosses a shuffle.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from imaging_io import storage
from imaging_io.errors import UsageError, is_environment_fault
from imaging_io.tables import cells

_BATCH_VALUES = 2**20
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 1024, 65536


@dataclass(frozen=True)
class Columns:
    """What is taken from each Parquet file."""

    names: Sequence[str]  # of the features, one for each number
    widths: Mapping[str, int | None]  # of each feature column; None where it holds single numbers
    carried: pa.Schema  # what goes to the scores unchanged
    drop_missing: bool
    numbered: bool = True  # rows have no id, so the scores give their positions


class FeatureRows(NamedTuple):
    values: np.ndarray  # (columns, rows)
    positions: np.ndarray  # in the whole input, from 0
    carried: pa.RecordBatch


@dataclass(frozen=True)
class Chunk:
    """Some row groups of a Parquet file."""

    columns: Columns
    path: str
    rows: int
    row_groups: Sequence[int] | None = None
    first_in_file: int = 0
    fitted: bool = True
    # For each text column that is copied to the scores, the narrowest type that holds this chunk's cells.
    fits: Mapping[str, pa.DataType] = field(default_factory=dict)
    # Set once all chunks are counted: its number, its first row, and the rows of the whole input.
    number: int = 0
    first: int = 0
    total: int = 0

    def batches(self, carry: bool) -> Iterator[FeatureRows]:
        """Complete rows, a few megabytes at a time, however large a row group is."""
        columns, at = self.columns, 0
        carried = columns.carried.names if carry else []
        size = int(np.clip(_BATCH_VALUES // len(columns.names), _MIN_BATCH_ROWS, _MAX_BATCH_ROWS))
        for table in self._tables(list(dict.fromkeys([*columns.widths, *carried])), size):
            values, positions = self._values(table), self.first + at + np.arange(len(table))
            batch = FeatureRows(values, positions, table.select(carried))
            # One sum finds that all is well sooner than a look at every cell does.
            yield batch if np.isfinite(values.sum()) else self._complete_rows(batch, at)
            at += len(table)

    def _tables(self, names: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        with open_parquet(self.path) as file:
            yield from file.iter_batches(size, self.row_groups, names, use_threads=False)

    def _values(self, table: pa.RecordBatch) -> np.ndarray:
        has_vectors = any(self.columns.widths.values())  # which lie row by row, and are then copied as they lie
        values, at = np.empty((len(self.columns.names), len(table)), order="F" if has_vectors else "C"), 0
        for name, width in self.columns.widths.items():
            if width is None:
                values[at] = _numbers(table[name])
            elif (whole := pc.equal(pc.list_value_length(table[name]), width).fill_null(False)).false_count:
                rows, vectors = whole.to_numpy(zero_copy_only=False), table[name].filter(whole)
                values[at : at + width] = np.nan
                values[at : at + width, rows] = _numbers(vectors.flatten()).reshape(-1, width).T
            else:
                values[at : at + width] = _numbers(table[name].flatten()).reshape(-1, width).T
            at += width or 1
        return values

    def _complete_rows(self, batch: FeatureRows, at: int) -> FeatureRows:
        finite = np.isfinite(batch.values)
        complete = finite.all(axis=0)
        if not complete.all() and not self.columns.drop_missing:
            row = int(complete.argmin())
            names = [name for name, width in self.columns.widths.items() for _ in range(width or 1)]
            name = names[finite[:, row].argmin()]
            wanted = f"a list of {width} finite numbers" if (width := self.columns.widths[name]) else "a finite number"
            where = f"{self.path}, row {self.first_in_file + at + row} (from 0), column {name}"
            raise bad_cell(where, f"is missing or not {wanted}")
        carried = batch.carried.filter(complete) if batch.carried.num_columns else batch.carried
        return FeatureRows(batch.values[:, complete], batch.positions[complete], carried)


class Source(Protocol):
    """A kind of input. Making one reads no more than a header and the first rows."""

    columns: Columns
    notes: Sequence[str]

    def pieces(self) -> Iterator[Any]:
        """The input cut up, in order."""

    def chunk(self, piece: Any, staged_path: str) -> Chunk:
        """A piece as Parquet; written to `staged_path`, unless it is Parquet already."""


def vector_names(column: str, width: int) -> list[str]:
    return [f"{column}[{number}]" for number in range(width)]


def bad_cell(where: str, cause: str) -> UsageError:
    return UsageError(f"{where}: the cell {cause}. Mend it, pass --missing=drop, or choose other --columns.")


@contextmanager
def open_parquet(path: str) -> Iterator[pq.ParquetFile]:
    # Arrow reads a local file without Python's help. Small buffers keep it from loading whole row groups.
    try:
        with storage.open_read(path) if storage.is_remote(path) else pa.OSFile(path) as stream:
            yield pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        if is_environment_fault(error):
            raise
        raise UsageError(f"{path} cannot be read as Parquet ({error}). Copy or write it again.") from None


def stage(path: str, table: pa.Table) -> int:
    """Writes a file that is quick to read again, and returns its number of rows."""
    with storage.create(path) as stream:
        pq.write_table(table, stream, compression="none", use_dictionary=False, write_statistics=False)
    return len(table)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _numbers(column: pa.Array) -> np.ndarray:
    """NaN for a missing cell."""
    if pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False)
    if is_numeric(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return np.where(cells.matches(text, ","), np.nan, cells.to_numbers(text))
