"""Two ways to find the colours of haematoxylin and eosin among optical densities of shape (3, pixels).

Both return unit vectors as the columns of a 3 x 2 matrix, haematoxylin first.
"""

import math
import operator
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
    return _haematoxylin_first(plane @ [np.cos(angles), np.sin(angles)])


def vahadane_vectors(density: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Sparse non-negative factorisation (Vahadane et al., 2016), by a fixed number of exact alternating steps."""
    # Rows are the three densities and then the two amounts, so that one product gives all that a step needs.
    work = np.empty((5, density.shape[1]), np.float32)
    work[:3] = density
    vectors = [_unit(vector) for vector in start.clip(1e-3).T.tolist()]
    for _ in range(_ROUNDS):
        _sparse_amounts(work[:3], vectors, out=work[3:])
        products = (work[3:] @ work.T).tolist()
        for stain, other in ((0, 1), (1, 0)):
            overlap = products[stain][3 + other]
            best = [max(fit - share * overlap, 0) for fit, share in zip(products[stain], vectors[other], strict=False)]
            if any(best):  # a stain that no pixel uses keeps its colour
                vectors[stain] = _unit(best)
    return _haematoxylin_first(np.array(vectors).T)


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector)
    return [value / length for value in vector]


def _sparse_amounts(density: np.ndarray, vectors: list[list[float]], out: np.ndarray) -> None:
    """The non-negative lasso, which for two unit vectors has a closed form."""
    cosine = min(sum(map(operator.mul, *vectors)), 0.9999)
    first, second = np.array(vectors, np.float32) @ density - _SPARSITY
    np.maximum(np.minimum((first - cosine * second) / (1 - cosine**2), first), 0, out=out[0])
    np.maximum(second - cosine * out[0], 0, out=out[1])


def _haematoxylin_first(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, np.argsort(-vectors[0])]  # it absorbs more red
