"""Sorts index rows through temporary files, so that memory does not grow with the dataset."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

BUCKET_ROWS = 50_000
_KEY = "\0key"  # no feature is named so


class Spill:
    """Takes rows with evenly spread keys below `key_limit`, and gives each split's back in the order of the keys."""

    def __init__(self, folder: str, rows: int, key_limit: int) -> None:
        self._folder = Path(folder)
        self._bucket_width = np.uint64(min(key_limit // math.ceil(rows / BUCKET_ROWS) + 1, 2**64 - 1))
        self._buckets: dict[str, set[int]] = defaultdict(set)

    def add(self, split: str, rows: pa.Table, keys: np.ndarray) -> None:
        order = keys.argsort(kind="stable")
        rows = rows.append_column(_KEY, pa.array(keys)).take(order).combine_chunks()
        buckets, starts, counts = np.unique(keys[order] // self._bucket_width, return_index=True, return_counts=True)
        for bucket, start, count in zip(buckets.tolist(), starts, counts, strict=True):
            self._buckets[split].add(bucket)
            with self._path(split, bucket).open("ab") as file, pa.ipc.new_stream(file, rows.schema) as stream:
                stream.write_table(rows.slice(start, count))

    def sorted(self, split: str) -> Iterator[pa.Table]:
        for bucket in sorted(self._buckets[split]):
            data, tables = pa.BufferReader(self._path(split, bucket).read_bytes()), []
            while data.tell() < data.size():
                tables.append(pa.ipc.open_stream(data).read_all())
            yield pa.concat_tables(tables).sort_by(_KEY).drop_columns(_KEY)

    def _path(self, split: str, bucket: int) -> Path:
        return self._folder / f"{split}.{bucket}"
