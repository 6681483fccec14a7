"""Two ways to find the colours of haematoxylin and eosin among optical densities of shape (3, pixels).

Both return unit vectors as the columns of a 3 x 2 matrix, haematoxylin first.
"""

import math
from collections.abc import Callable

import numpy as np

_SPARSITY = 0.03  # a larger penalty draws the two vectors together, away from the pure stains that targets name
_ROUNDS = 30


def percentile(values: np.ndarray, percent: float, then: Callable[[float], float] = float) -> float:
    """np.percentile of `then(values)` for a rising `then`, several times faster. Reorders the values."""
    position = percent / 100 * (len(values) - 1)
    rank = int(position)
    values.partition(rank)
    below = then(values[rank])
    return below if rank == position else below + (then(values[rank + 1 :].min()) - below) * (position - rank)


def macenko_vectors(density: np.ndarray, alpha: float) -> np.ndarray:
    """The extreme colours within the plane that holds most of the density (Macenko et al., 2009)."""
    products = np.array([[row @ other for other in density] for row in density], np.float64)
    plane = np.linalg.eigh(products)[1][:, [2, 1]]
    plane[:, 0] *= np.sign(plane[:, 0].sum())
    along, across = plane.T.astype(np.float32) @ density
    slopes = across / np.maximum(along, np.float32(1e-9))
    angles = [percentile(slopes, percent, math.atan) for percent in (alpha, 100 - alpha)]
    return _haematoxylin_first(plane @ np.stack([np.cos(angles), np.sin(angles)]))


def vahadane_vectors(density: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Sparse non-negative factorisation (Vahadane et al., 2016), by a fixed number of exact alternating steps."""
    vectors = start.clip(1e-3)
    for _ in range(_ROUNDS):
        vectors /= np.linalg.norm(vectors, axis=0)
        amounts = _sparse_amounts(density, vectors)
        overlap, fit = amounts @ amounts.T, density @ amounts.T
        for stain, other in ((0, 1), (1, 0)):
            best = (fit[:, stain] - vectors[:, other] * overlap[0, 1]).clip(0)
            if best.any():  # a stain that no pixel uses keeps its colour
                vectors[:, stain] = best / np.linalg.norm(best)
    return _haematoxylin_first(vectors)


def _sparse_amounts(density: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The non-negative lasso, which for two unit vectors has a closed form."""
    cosine = min(float(vectors[:, 0] @ vectors[:, 1]), 0.9999)
    first, second = vectors.T @ density - _SPARSITY
    of_first = np.minimum((first - cosine * second) / (1 - cosine**2), first).clip(0)
    return np.stack([of_first, (second - cosine * of_first).clip(0)])


def _haematoxylin_first(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, np.argsort(-vectors[0])]  # it absorbs more red
