"""Bags with their features as both frameworks take them: classes as numbers, and nothing absent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from imaging_io.dataset.loaders.feed import Feed
from imaging_io.dataset.manifest import Features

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


def tensor_columns(folder: str, features: Features, rows: pa.Table) -> Columns:
    if not features:
        return {}
    # Every label gets a has_NAME, so that the bags of every split and fold have the same keys.
    labels = [name for name, feature in features.items() if feature.label]
    return Feed(folder, features, rows, labels, even=False).columns(rows)
