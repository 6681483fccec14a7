"""Changes to the samples of a batch, whole or plane by plane. With --neighbors, several samples show the same plane."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from imaging_io.errors import SourceError, UsageError
from imaging_io.volumes.calibration import Calibration
from imaging_io.volumes.scan import Scan
from transforms.core.batch import Batch
from transforms.core.sample import Sample

_ChangePlane = Callable[[np.ndarray, Calibration, Scan], np.ndarray]


def scan_of(sample: Sample) -> Scan:
    if sample.scan is None:
        raise UsageError("A step made a Sample with no scan. Use sample.with_image(...), or MapSamples or MapBatches.")
    return sample.scan


def map_samples(batch: Batch, change: Callable[[Sample], Sample]) -> Batch:
    """A sample that cannot be changed fails its own files, and no others."""
    samples, errors = [], {}
    for sample in batch.samples:
        try:
            samples.append(change(sample))
        except OverflowError as error:
            errors[sample.source] = SourceError("out_of_range", f"{error}. Use --dtype=float32.")
        except SourceError as error:
            errors[sample.source] = error
    if errors and batch.samples[0].image.ndim == 4:  # a volume has many files
        return batch.stopped(next(iter(errors.values())))
    outcomes = tuple(o.stopped(errors[o.source]) if o.source in errors else o for o in batch.outcomes)
    return replace(batch, samples=tuple(samples), outcomes=outcomes)


def as_channels(block: np.ndarray, indexes: Sequence[int]) -> np.ndarray:
    """Those planes of a block as (height, width, channels): a view, where they are adjacent."""
    first, count = indexes[0], len(indexes)
    is_run = list(indexes) == list(range(first, first + count))
    return (block[first : first + count] if is_run else block[list(indexes)]).transpose(1, 2, 0)


def map_planes(samples: Iterable[Sample], change: _ChangePlane) -> Iterator[tuple[Sample, np.ndarray]]:
    """Each slice, and its image with each plane changed. Slices of one plane are taken one at a time."""
    for is_single, alike in itertools.groupby(samples, lambda sample: sample.image.shape[-1] == 1):
        if is_single:
            for sample in alike:
                scan = scan_of(sample)
                yield sample, change(sample.image[..., 0], scan.calibration, scan)[..., None]
        else:
            together = list(alike)
            yield from zip(together, _map_shared_planes(together, change), strict=True)


def _map_shared_planes(samples: Sequence[Sample], change: _ChangePlane) -> list[np.ndarray]:
    """A plane that samples share is changed once, and stays shared."""
    changed: list[np.ndarray] = []
    index_at: dict[int, int] = {}
    indexes: list[list[int]] = []
    for sample in samples:
        planes, scan = sample.image.transpose(2, 0, 1), scan_of(sample)
        for plane, calibration in zip(planes, scan.calibrations_of(len(planes)), strict=True):
            if index_at.setdefault(plane.ctypes.data, len(changed)) == len(changed):
                changed.append(change(np.ascontiguousarray(plane), calibration, scan))
        indexes.append([index_at[plane.ctypes.data] for plane in planes])
    if len(changed) == sum(map(len, indexes)):  # none is shared, and so they need not be of one size
        return [np.stack([changed[index] for index in own]).transpose(1, 2, 0) for own in indexes]
    block = np.stack(changed)
    return [as_channels(block, own) for own in indexes]
