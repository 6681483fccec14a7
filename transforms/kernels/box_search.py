"""Which boxes and points lie on which samples."""

from collections.abc import Iterator

import numpy as np
import shapely

_PAIRS_AT_ONCE = 20_000_000


def boxes_on(boxes: np.ndarray, samples: np.ndarray) -> Iterator[np.ndarray]:
    """For each sample (x, y, width, height), the ascending positions of the boxes (x0, y0, x1, y1) that reach into it.

    A point on the edge between two samples lies on the right or lower one.
    """
    tree = shapely.STRtree(shapely.linestrings(boxes.reshape(-1, 2, 2)))  # a diagonal has its box's bounds
    step = max(1, _PAIRS_AT_ONCE // max(1, len(boxes)))
    for start in range(0, len(samples), step):
        low = samples[start : start + step, :2]
        high = low + samples[start : start + step, 2:]
        sample, box = tree.query(shapely.box(*low.T, *high.T))
        starts, ends = boxes[box, :2], boxes[box, 2:]
        reaches = ((starts < high[sample]) & ((ends > low[sample]) | (starts == low[sample]))).all(axis=1)
        counts = np.bincount(sample[reaches], minlength=len(low))
        yield from map(np.sort, np.split(box[reaches], counts.cumsum()[:-1]))
