"""A scan's mask, from its label maps."""

from collections.abc import Sequence

import cv2
import numpy as np

from imaging_io.annotations.label_maps import planes_of, read_label_map
from imaging_io.content import changed
from transforms.nifti.settings import NiftiSettings
from transforms.nifti.survey import Survey, digest_of
from transforms.volumes.masks import Classes, class_values


def read_mask(
    survey: Survey, levels: Sequence[int], classes: Classes, settings: NiftiSettings
) -> tuple[np.ndarray, np.ndarray]:
    """On those slices, and for each the number of voxels in which a class of one file covers another's."""
    assert survey.slices
    depth, height, width = survey.slices.shape
    planes = planes_of(survey.slices.affine, depth)[list(levels)]
    mask, overlaps = np.zeros((len(levels), height, width), np.uint8), np.zeros(len(levels), int)
    for one in survey.maps:
        if not (values := class_values(one.names, settings, classes)):
            continue
        if digest_of(found := read_label_map(one.path)) != one.digest:
            raise changed(f"its label map {one.path} differs")
        table = np.zeros(np.iinfo(found.values.dtype).max + 1, np.uint8)
        table[list(values)] = list(values.values())
        is_kept = found.values.itemsize == 1 and all(values.get(value) == value for value in one.names)
        for at, plane in enumerate(mask):
            if not (drawn := found.on_planes(planes[at : at + 1], (height, width))[0]).any():
                continue
            drawn = drawn if is_kept else cv2.LUT(drawn, table) if drawn.itemsize == 1 else table[drawn]
            if one is not survey.maps[0]:
                overlaps[at] += np.count_nonzero((plane > 0) & (drawn > 0) & (plane != drawn))
            np.maximum(plane, drawn, out=plane)
    return mask, overlaps
