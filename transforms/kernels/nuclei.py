"""Gives nuclei the target's hue. Densities are natural logarithms, in arrays of shape (3, pixels).

Macenko's method takes the extreme hues for the pure stains. But scanners do not keep to Beer and Lambert's law, so a
stain's hue drifts with its density, and on a blue-toned slide the bluest thing is pale cytoplasm. The nuclei then
seem to be full of eosin, and would come out maroon.
"""

import numpy as np

from transforms.kernels.glass import GREY_WEIGHTS
from transforms.kernels.stain_vectors import percentile

# The share of the way by which the tissue's median hue moves to the target's. All the way would turn the pink of a
# slide that is mostly stroma to mauve.
_BULK_PULL = 0.6
_LEAST_ANGLE = 0.05  # radians: a median colour this near to the nuclei's just moves with them, or noise would grow


def nuclear_density(tissue: np.ndarray) -> np.ndarray:
    """The density of the mean colour of the darkest twentieth, less any blood in it, which passes red light."""
    darkness = tissue[0] + tissue[1]
    darkest = tissue.compress(darkness >= percentile(darkness.copy(), 95), axis=1)
    nuclei = darkest.compress(darkest[0] >= percentile(darkest[0].copy(), 90) / 4, axis=1)
    return -np.log(np.exp(-nuclei).mean(axis=1))  # a mean of densities would follow the blackest, noisiest pixels


def hue_correction(matrix: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The least addition to a 3 x 3 colour map that gives nuclei the target's hue, and leaves them as dark.

    `source` and `target` have two columns: the density of nuclei, and that of the tissue's median colour.
    """
    source = source / np.linalg.norm(source, axis=0)
    mapped = matrix @ source
    wanted = target * (GREY_WEIGHTS @ mapped) / (GREY_WEIGHTS @ target)
    ridge = np.diag([0, _LEAST_ANGLE**2])
    return (wanted - mapped) * [1, _BULK_PULL] @ np.linalg.solve(source.T @ source + ridge, source.T)
