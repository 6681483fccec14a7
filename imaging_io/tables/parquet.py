"""A Parquet file, as a table of text."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.tables.layout import NO_DELIMITER, TableLayout, check_distinct
from imaging_io.tables.rows import TextBlock, data_block
from imaging_io.tables.typed_cells import as_text

_BLOCK_ROWS = 2**15


@contextlib.contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    with storage.open_read(path) as stream:
        try:
            yield pq.ParquetFile(stream)
        except (pa.ArrowException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"{path} cannot be read as Parquet ({cause}). Write it again, or as CSV.") from None


def inspect_parquet(path: str) -> TableLayout:
    """Columns of lists or structures are passed over."""
    with _opened(path) as file:
        columns = tuple(field.name for field in file.schema_arrow if not pa.types.is_nested(field.type))
    check_distinct(path, columns)
    index = frozenset(name for name in columns if name.startswith("__index_level_"))  # from pandas
    return TableLayout(path, NO_DELIMITER, columns, index, padding=0, has_header=True, first_row=1, offset=0)


def parquet_blocks(layout: TableLayout) -> Iterator[TextBlock]:
    row = layout.first_row
    with _opened(layout.path) as file:
        for batch in file.iter_batches(_BLOCK_ROWS, columns=list(layout.columns), use_threads=False):
            if batch.num_columns:
                text, stored_as = zip(*(as_text(batch[name]) for name in layout.columns), strict=True)
                filled = [column.fill_null("") for column in text]
                yield data_block(layout, filled, row + np.arange(len(batch)), stored_as)
            row += len(batch)
