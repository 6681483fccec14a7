"""Guesses where tissue lies under ink and dust, to tell a slide that lost tissue from one that is marked beside it."""

import cv2
import numpy as np

from transforms.kernels import masks
from transforms.kernels.glass import density
from transforms.kernels.tissue import TissueMap

_VIEW_SIDE = 600
_WIDEST_MARK = 0.15  # as a share of the tissue's extent
_LEAST_GRAIN = 0.02  # optical density: ink on glass has less texture


def hidden_tissue(overview: np.ndarray, tissue: TissueMap) -> np.ndarray:
    """The artefacts that tissue shows through, or that have tissue on both sides."""
    view = masks.shrunk(overview, max(1, round(max(overview.shape) / _VIEW_SIDE)))
    covered = np.logical_or.reduce(list(tissue.artefacts.values()))
    marks, clear = masks.resized(covered, view.shape), masks.resized(tissue.mask, view.shape)
    # A filter adds to the density, and so leaves its texture. Some channel passes enough light to show it.
    grain = cv2.absdiff(density(view, tissue.glass), density(cv2.medianBlur(view, 3), tissue.glass))
    grain = cv2.blur(grain.min(axis=2), (5, 5))
    least = max(_LEAST_GRAIN, cv2.mean(grain, clear.view(np.uint8))[0] / 2)
    seen = clear | masks.wide_parts(marks & (grain > least), 3)
    reach = max(1, round(_WIDEST_MARK * max(cv2.boundingRect(seen.view(np.uint8))[2:]) / 2))
    return covered & masks.resized(masks.close_gaps(seen, reach), overview.shape)
