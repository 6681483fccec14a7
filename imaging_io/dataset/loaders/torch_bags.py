"""Bags for PyTorch's DataLoader."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from imaging_io.dataset.loaders.bag_feed import BagFeed


class TorchBags(Dataset):
    """Indexed by position, so the DataLoader's own shuffling and samplers work."""

    def __init__(self, feed: BagFeed) -> None:
        self._feed = feed
        # Shared, since a DataLoader's workers hold copies of this object.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Draws anew from the bags that are larger than `max_size`."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._feed)

    def __getitem__(self, position: int) -> dict[str, Any]:
        return {name: _tensor(value) for name, value in self._feed.read(position, int(self._epoch)).items()}


def _tensor(value: Any) -> Any:
    """Text stays as it is, or becomes a list."""
    if isinstance(value, str):
        return value
    return value.tolist() if value.dtype == object else torch.from_numpy(np.asarray(value))
