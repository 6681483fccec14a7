"""A scan's mask, from its label maps."""

from collections.abc import Sequence

import cv2
import numpy as np

from imaging_io import storage
from imaging_io.annotations.label_maps import LabelMap, planes_of, read_label_map
from imaging_io.content import Content, changed
from imaging_io.volumes.geometry import plane_corners
from transforms.nifti.settings import NiftiSettings
from transforms.nifti.survey import Survey, SurveyedMap, digest_of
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
        values, reached = (
            class_values(one.names, settings, classes),
            [at for at, level in enumerate(levels) if level in one.span],
        )
        if not (values and reached):
            continue
        found = _read(one, plane_corners(planes[reached], (height, width)))
        table = np.zeros(np.iinfo(found.values.dtype).max + 1, np.uint8)
        held = [value for value in values if value < len(table)]  # its other planes may have larger ones
        table[held] = [values[value] for value in held]
        is_kept = found.values.itemsize == 1 and all(values.get(value) == value for value in one.names)
        for at in reached:
            drawn = found.on_planes(planes[at : at + 1], (height, width))[0]
            if not len(rows := np.flatnonzero(drawn.max(axis=1))):
                continue
            drawn, plane = drawn[rows[0] : rows[-1] + 1], mask[at, rows[0] : rows[-1] + 1]
            drawn = drawn if is_kept else cv2.LUT(drawn, table) if drawn.itemsize == 1 else table[drawn]
            if one is not survey.maps[0]:
                overlaps[at] += np.count_nonzero((plane > 0) & (drawn > 0) & (plane != drawn))
            np.maximum(plane, drawn, out=plane)
    return mask, overlaps


def _read(one: SurveyedMap, around: np.ndarray) -> LabelMap:
    """Only the planes around these points, unless the file has been touched since the survey."""
    found = read_label_map(path := one.file.path, around)
    if (now := storage.stat(path)) and Content.of(one.file).is_untouched(now):
        return found
    if digest_of(found := read_label_map(path)) != one.digest:
        raise changed(f"its label map {path} differs")
    return found
