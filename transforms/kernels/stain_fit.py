"""What a slide's stains look like, and the colour map that takes one such fit to another.

Densities are natural logarithms, in arrays of shape (3, pixels).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from transforms.kernels.glass import Colour, density
from transforms.kernels.nuclei import hue_correction, nuclear_density
from transforms.kernels.stain_vectors import macenko_vectors, percentile, vahadane_vectors

LEAST_PIXELS = 100  # of tissue, to judge a stain by
STAINED = 0.1  # the density of the palest tissue
MAX_GAIN = 2.0  # by which differences in optical density, and so noise, may grow
_MAX_LONE_GAIN = 1.5  # where one stain is missing, the other's strength says more of the tissue than of the lab
_MEDIAN_WEIGHT = 0.35  # how far both gains move towards matching the tissue's median density
_TRUST = 0.9  # the power to which gains are raised: a slide is dark or pale partly for the tissue that it holds
_NOISY = 1.5  # above this green density, a few grey levels of noise look like a lot of eosin
_NEAR_BLACK = 2.3  # above this green density, under a tenth of the light gets through


class StainFit(NamedTuple):
    """The stains of a slide, a sample or a target."""

    vectors: np.ndarray  # 3 x 2: the density that a unit of haematoxylin, and of eosin, adds to each channel
    strengths: np.ndarray  # the 99th percentile of each stain's amount
    medians: np.ndarray  # each stain's amount in the tissue's median colour
    seen: np.ndarray  # for each stain, 1 if it was plainly there, down to 0 if its vector is the target's
    nuclei: np.ndarray = np.empty(0)  # their density in each channel

    @property
    def is_legacy(self) -> bool:
        """Whether a release that did not measure nuclei stored this fit. It keeps that release's rules and pixels."""
        return not len(self.nuclei)

    @property
    def landmarks(self) -> np.ndarray:
        """3 x 2: the density of nuclei, and that of the tissue's median colour."""
        return np.column_stack([self.nuclei, self.vectors @ self.medians])

    @property
    def has_nuclei(self) -> float:
        """1 if the darkest tissue is mostly haematoxylin, down to 0 if it is stroma or blood."""
        if self.is_legacy:
            return 0.0
        return float(np.interp(self.nuclei[0] / self.nuclei[1], [0.4, 0.55], [0, 1]))


def _named_target(vectors: list[list[float]], strengths: np.ndarray) -> StainFit:
    """A published target gives only vectors and strengths. The rest is in the proportions that real tissue has."""
    medians = strengths * [0.2, 0.4]
    nuclei = np.array(vectors) @ [1, 0.27]  # haematoxylin with a little eosin
    return StainFit(np.array(vectors), strengths, medians, np.ones(2), nuclei)


TARGETS = {
    "standard": _named_target([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]], np.array([1.9705, 1.0308])),
    "tupac": _named_target(
        [[0.54598845, 0.322116], [0.72385198, 0.76419107], [0.42182333, 0.55879629]],
        np.array([0.82791151, 0.61137274]) * np.log(10),
    ),
}


def sample_density(images: Sequence[np.ndarray], glass: Colour, count: int) -> np.ndarray:
    """The densities of about `count` evenly spread pixels."""
    step = max(1, round((sum(image.size for image in images) / 3 / count) ** 0.5)) | 1  # odd: JPEG blocks are even
    picked = (image[::step].take(range(0, image.shape[1], step), axis=1) for image in images)  # quicker than a slice
    pixels = np.concatenate([some.reshape(1, -1, 3) for some in picked], axis=1)
    return np.concatenate(cv2.split(density(pixels, glass)))


def tissue_density(found: np.ndarray) -> np.ndarray | None:
    """Leaves out glass, and the ink and dirt that the mask was too coarse to see. None if too little is left."""
    red, green, blue = found
    tissue = (green > STAINED) & (red < 1.15 * green) & (blue < green) & (np.minimum(red, blue) < 0.85 * green)
    return found.compress(tissue, axis=1) if np.count_nonzero(tissue) >= LEAST_PIXELS else None


def fit_stains(tissue: np.ndarray, target: StainFit, alpha: float, floor: float, method: str) -> StainFit:
    """By Vahadane's method if `method` names it, or else Macenko's. A stain that is absent takes `target`'s vector."""
    median = [percentile(channel.copy(), 50) for channel in tissue]
    # The hue of a near-black pixel is mostly noise and clipping, yet its great density would outweigh the rest.
    # Reinhard's method asks only whether there is haematoxylin, and of that the darkest pixels are the best sign.
    use_all = method == "reinhard" or target.is_legacy
    legible = tissue if use_all else tissue.compress(tissue[1] <= max(_NEAR_BLACK, median[1]), axis=1)
    vectors, seen = _plausible(_stain_vectors(legible, alpha, floor, method == "vahadane"), target.vectors)
    unmix = np.linalg.pinv(vectors)
    medians = unmix @ median
    haematoxylin, eosin = unmix.astype(np.float32) @ tissue
    clear = tissue[1] <= max(_NOISY, percentile(tissue[1].copy(), 80))
    strengths = np.array([percentile(haematoxylin, 99), percentile(eosin.compress(clear), 99)]).clip(0.01)
    if target.is_legacy:
        return StainFit(vectors, strengths, medians, seen)
    # No stain has a negative amount. The fit of one that seems to is false, and its gain would bleach the tissue.
    seen *= np.interp(medians / strengths, [-0.5, -0.1], [0, 1])
    return StainFit(vectors, strengths, medians, seen, nuclear_density(tissue))


def _stain_vectors(tissue: np.ndarray, alpha: float, floor: float, sparse: bool) -> np.ndarray:
    dense = tissue.min(axis=0) >= floor
    if np.count_nonzero(dense) < 0.2 * len(dense):  # faded tissue, or eosin so pure that it passes all red
        dense = tissue[1] >= np.median(tissue[1])
    vectors = macenko_vectors(tissue.compress(dense, axis=1), alpha)
    return vahadane_vectors(tissue[:, :: 1 + tissue.shape[1] // 2000], vectors) if sparse else vectors


def _plausible(vectors: np.ndarray, fallback: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vectors to use, and how plainly each stain was seen, from 0 to 1.

    In tissue with one stain, the second vector is only noise about the first. So a vector fades into the fallback
    where its ratio of red to green is wrong for its stain, or where the two are only a few degrees apart.
    """

    def blend(shares: np.ndarray) -> np.ndarray:
        mixed = vectors * shares + fallback * (1 - shares)
        return mixed / np.linalg.norm(mixed, axis=0)

    vectors = vectors[:, np.argsort(vectors[2] - vectors[0])]  # haematoxylin is the bluer
    red_to_green = vectors[0] / vectors[1].clip(1e-3)
    seen = np.array([np.interp(red_to_green[0], [0.45, 0.6], [0, 1]), np.interp(red_to_green[1], [0.88, 1.0], [1, 0])])
    degrees_apart = np.degrees(np.arccos(min(1.0, blend(seen).prod(axis=1).sum())))
    seen *= np.interp(degrees_apart, [6, 12], [0, 1])
    return blend(seen), seen


def density_map(source: StainFit, target: StainFit) -> np.ndarray:
    """The 3 x 3 matrix that turns the source's optical densities into the target's."""
    gains = target.strengths / source.strengths
    # A percentile speaks for the darkest nuclei alone, so the bulk of the tissue has a say in both gains.
    wanted = target.medians.sum()
    gains *= (wanted / max(gains @ source.medians, 0.01)) ** _MEDIAN_WEIGHT
    # Unless both stains were seen, they share one gain.
    both = source.seen.min()
    gains = both * gains + (1 - both) * min(wanted / max(source.medians.sum(), 0.01), _MAX_LONE_GAIN)
    trust = 1 if target.is_legacy else _TRUST
    gains **= trust
    # What is neither stain, such as blood or pigment, passes through along the third axis.
    matrix = _basis(target.vectors) * [*gains, min(1, *gains)] @ np.linalg.inv(_basis(source.vectors))
    anchor = source.vectors @ source.medians  # the colour whose hue the limit on gain must not move
    if share := source.has_nuclei * target.has_nuclei:
        matrix += share * hue_correction(matrix, source.landmarks, target.landmarks)
        anchor = share * source.nuclei / np.linalg.norm(source.nuclei) + (1 - share) * anchor / np.linalg.norm(anchor)
    return _bounded(matrix, anchor, MAX_GAIN**trust)


def _bounded(matrix: np.ndarray, colour: np.ndarray, most: float) -> np.ndarray:
    """Limits the gain to `most`, separately along `colour` and across it, so that `colour` keeps its mapped hue."""
    along = matrix @ np.outer(colour, colour) / (colour @ colour)
    left, stretch, right = np.linalg.svd(matrix - along)
    return along * min(1, most / np.linalg.norm(along)) + left * np.minimum(stretch, most) @ right


def _basis(vectors: np.ndarray) -> np.ndarray:
    """3 x 3: the two stain vectors, and a unit vector at right angles to both."""
    (a, x), (b, y), (c, z) = rows = vectors.tolist()
    normal = b * z - c * y, c * x - a * z, a * y - b * x  # np.cross takes 20 times as long, for every sample
    return np.array([[*row, side / math.hypot(*normal)] for row, side in zip(rows, normal, strict=True)])
