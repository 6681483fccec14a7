"""A dataset for PyTorch's DataLoader."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, get_worker_info

from imaging_io.dataset.arrays import decoded_arrays
from imaging_io.dataset.encodings import planar
from imaging_io.dataset.loaders.feed import Feed
from imaging_io.dataset.manifest import BOX_CLASSES, BOXES

_WORKER_SLOTS = 256  # counters of passes, one for each of a DataLoader's workers


def process_rank() -> dict[str, Any]:
    """This process's place in a distributed job, also under torchrun before the process group starts."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    return {}


class TorchDataset(IterableDataset):
    """Yields each of this rank's records once a pass, however many workers the DataLoader has."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        # Shared, since a DataLoader's workers hold copies of this object.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._passes = torch.zeros(_WORKER_SLOTS, dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Deals the records to ranks and workers anew. Without it, each pass reorders the same shares."""
        self._epoch.fill_(epoch)
        self._passes.zero_()

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Iterator[Any]:
        worker, workers = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        repeat = int(self._passes[worker % _WORKER_SLOTS])
        self._passes[worker % _WORKER_SLOTS] += 1
        return self._records(self._feed.blocks(int(self._epoch), worker, workers, repeat))

    def _records(self, blocks: Iterator[pa.Table]) -> Iterator[Any]:
        feed = self._feed
        for rows in blocks:
            columns = {name: _items(column) for name, column in feed.columns(rows).items()}
            for name in (BOXES, BOX_CLASSES) if feed.has_boxes else ():  # ragged, so no collate makes tensors of them
                columns[name] = list(map(torch.from_numpy, columns[name]))
            # Converted as it is decoded, each image frees its first buffer at once, for the next to reuse.
            for at, arrays in enumerate(decoded_arrays(feed.folder, rows, feed.arrays, planar)):
                record = {name: column[at] for name, column in columns.items()}
                for name, values in zip(feed.arrays, arrays, strict=True):
                    record[name] = torch.from_numpy(values)
                yield feed.example(record)


def _items(column: Any) -> list[Any]:
    """A column's items in forms that the default collate takes: it refuses arrays of text."""
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == np.int64:
        return column.tolist()  # collated faster than NumPy's own numbers
    return [item.tolist() if isinstance(item, np.ndarray) and item.dtype == object else item for item in column]
