"""A NIfTI or NRRD label map as the annotation of a DICOM series."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from imaging_io.annotations.drawing import Fit, Planes, References, Regions, split_values
from imaging_io.annotations.label_maps import LabelMap, read_label_map


class PlacedMap:
    """Its names and its fit take the whole file. The regions of some slices take only the planes that reach them."""

    def __init__(self, path: str, structure: str, copy: str) -> None:
        self._path, self._structure, self._copy = path, structure, copy

    @cached_property
    def _map(self) -> LabelMap:
        return read_label_map(self._path)

    @property
    def names(self) -> dict[int, str]:
        return self._map.names(None, self._structure)

    def references(self) -> References:
        return References()

    def fit(self, planes: Planes, numbers: Collection[int]) -> Fit:
        self._map.check_fit(planes.vectors, planes.shape)
        values, to_patient, middle, span = self._map.values, self._map.header.matrix[:3], None, range(0)
        if labelled := self._map.labelled:
            depth = labelled[len(labelled) // 2]
            voxels = np.argwhere(values[depth])
            middle = planes.middle_of((to_patient @ (depth, *voxels[len(voxels) // 2], 1))[None])
            span = planes.between(self._map.outline())
        return Fit(1, sorted(values.shape) == sorted((len(planes.vectors), *planes.shape)), middle=middle, span=span)

    def regions(self, planes: Planes, numbers: Collection[int]) -> list[Regions]:
        """All at once, so that a scan with a file for each structure holds only one of those in memory."""
        part = read_label_map(self._path, planes.corners, self._copy)
        placed = (part.on_planes(vectors, planes.shape)[0] for vectors in planes.vectors[:, np.newaxis])
        return [split_values(plane, numbers) for plane in placed]
