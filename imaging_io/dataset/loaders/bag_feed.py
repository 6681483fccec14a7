"""Bags with their features as both frameworks take them: classes as numbers, and nothing absent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from imaging_io.dataset.loaders.feed import tensor_columns
from imaging_io.dataset.manifest import Features
from imaging_io.dataset.rows import IndexRows

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class BagFeed:
    shared: Columns  # an item for each bag
    per_record: Columns  # an item for each record
    read_records: Callable[[int, Columns, int], Columns]  # a bag's vectors and its part of the columns, at an epoch

    def __len__(self) -> int:
        return len(next(iter(self.shared.values())))

    def read(self, position: int, epoch: int) -> dict[str, Any]:
        bag = self.read_records(position, self.per_record, epoch)
        return bag | {name: column[position] for name, column in self.shared.items()}


def bag_columns(rows: IndexRows, features: Features) -> Columns:
    # Every label gets a has_NAME, so that the bags of every split and fold have the same keys.
    labels = [name for name, feature in features.items() if feature.label]
    return tensor_columns(pa.table({name: rows.column(name) for name in features}), features, labels)
