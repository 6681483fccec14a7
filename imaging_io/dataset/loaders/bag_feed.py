"""Bags with their features as both frameworks take them: classes as numbers, and nothing absent."""

from typing import Any

import numpy as np
import pyarrow as pa

from imaging_io.dataset.bags import Bags
from imaging_io.dataset.loaders.feed import Feed
from imaging_io.dataset.manifest import Features


class BagFeed:
    def __init__(self, bags: Bags) -> None:
        self.bags = bags
        self.shared = _columns(bags, bags.shared, bags.index)
        self.per_record = _columns(bags, bags.per_record, bags.records)

    def read(self, position: int, epoch: int) -> dict[str, Any]:
        bag = self.bags.read(position, self.per_record, epoch)
        return bag | {name: column[position] for name, column in self.shared.items()}


def _columns(bags: Bags, features: Features, rows: pa.Table) -> dict[str, np.ndarray]:
    if not features:
        return {}
    # Every label gets a has_NAME, so that the bags of every split and fold have the same keys.
    labels = [name for name, feature in features.items() if feature.label]
    return Feed(bags.folder, features, bags.index, labels, even=False).columns(rows)
