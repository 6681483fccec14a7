"""A NIfTI or NRRD label map as the annotation of a DICOM series."""

from collections.abc import Collection

import numpy as np

from imaging_io.annotations.drawing import Fit, Planes, References, Regions, split_values
from imaging_io.annotations.label_maps import read_label_map


class PlacedMap:
    def __init__(self, path: str, structure: str) -> None:
        self._map = read_label_map(path)
        self.names = self._map.names(None, structure)

    def references(self) -> References:
        return References()

    def fit(self, planes: Planes, numbers: Collection[int]) -> Fit:
        self._map.check_fit(planes.vectors, planes.shape)
        values, middle = self._map.values, None
        if len(labelled := np.flatnonzero(values.max(axis=(1, 2)))):
            depth = labelled[len(labelled) // 2]
            voxels = np.argwhere(values[depth])
            middle = planes.middle_of((self._map.header.matrix @ (depth, *voxels[len(voxels) // 2], 1))[None, :3])
        return Fit(1, sorted(values.shape) == sorted((len(planes.vectors), *planes.shape)), middle=middle)

    def regions(self, planes: Planes, numbers: Collection[int]) -> list[Regions]:
        """All at once, so that a scan with a file for each structure holds only one of those in memory."""
        placed = (self._map.on_planes(vectors, planes.shape)[0] for vectors in planes.vectors[:, np.newaxis])
        return [split_values(plane, numbers) for plane in placed]
