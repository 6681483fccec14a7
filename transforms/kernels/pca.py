"""Standardisation and principal components from one pass over the rows, with Spark ML's semantics.

A batch is a float64 array of shape (columns, rows): columnar files fill it without a transpose.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

SCREE_LENGTH = 20
# Loadings this close count as equal, so that rounding cannot decide a component's sign.
_TIE = 1e-6


@dataclass(frozen=True)
class Moments:
    """The count, mean and centred cross-products of some rows.

    The mean is held as one real row and an offset from it. Differences of means then keep their digits when a
    column lies near 1e9, and a constant column has a variance of exactly 0.
    """

    count: int
    origin: np.ndarray
    offset: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, batch: np.ndarray) -> Self:
        origin = batch[:, 0].copy()
        centred = batch - origin[:, None]
        offset = centred.mean(axis=1)
        centred -= offset[:, None]
        return cls(batch.shape[1], origin, offset, centred @ centred.T)

    def merge(self, other: Self) -> Self:
        """The pairwise update of Chan, Golub and LeVeque."""
        count = self.count + other.count
        step = (other.origin - self.origin) + (other.offset - self.offset)
        products = np.outer(step * (self.count * other.count / count), step)
        products += self.products
        products += other.products
        return type(self)(count, self.origin, self.offset + step * (other.count / count), products)


class Standardized(NamedTuple):
    """How to standardise each column, and the covariance of the result."""

    rows: int
    mean: np.ndarray
    scale: np.ndarray  # 0 for a constant column
    covariance: np.ndarray


def standardize(moments: Moments, unit_variance: bool = True) -> Standardized:
    """Centres, and divides by the sample standard deviation if asked to."""
    covariance = moments.products / (moments.count - 1)
    scale = np.sqrt(covariance.diagonal()) if unit_variance else np.ones(len(covariance))
    covariance *= _reciprocal(scale)
    covariance *= _reciprocal(scale)[:, None]
    return Standardized(moments.count, moments.origin + moments.offset, scale, covariance)


def principal_axes(covariance: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The leading axes as rows, each with its largest loading positive, and their shares of the variance."""
    size = len(covariance)
    if size <= 512:  # quicker than importing SciPy
        variances, vectors = np.linalg.eigh(covariance)
    else:
        from scipy.linalg import eigh

        variances, vectors = eigh(covariance, subset_by_index=(max(size - count, 0), size - 1))
    axes = vectors.T[::-1][:count]
    largest = (np.abs(axes) >= np.abs(axes).max(axis=1, keepdims=True) - _TIE).argmax(axis=1)
    signs = np.sign(axes[np.arange(len(axes)), largest])
    return axes * signs[:, None], variances[::-1][:count].clip(0) / covariance.trace()


def project(batch: np.ndarray, mean: np.ndarray, scale: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Scores, of shape (components, rows)."""
    return (axes * _reciprocal(scale)) @ (batch - mean[:, None])


def _reciprocal(scale: np.ndarray) -> np.ndarray:
    return np.divide(1, scale, out=np.zeros(len(scale)), where=scale > 0)
