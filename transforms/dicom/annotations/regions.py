"""Each record's region while it is still a plan, so that what --roi and thinning drop is never decoded."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from imaging_io.dataset.manifest import REGION
from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError
from transforms.dicom.annotations.matching import StackMarks
from transforms.dicom.annotations.painting import Painting, painted, planes_of_stack
from transforms.dicom.geometry import volume_scan
from transforms.dicom.records import Record
from transforms.dicom.settings import DicomSettings
from transforms.volumes.masks import count_voxels, left_out_by_roi, region_of
from transforms.volumes.patches import Corner, patch_corners, patch_id, patch_of
from transforms.volumes.plan import plan_volume


class StackRegions:
    """Paints a stack's mask when it is first asked, and keeps only the regions."""

    def __init__(
        self, stack: Sequence[Frame], marks: StackMarks, classes: tuple[str, ...], settings: DicomSettings
    ) -> None:
        self._stack, self._marks, self._classes, self._settings = stack, marks, classes, settings
        self._regions: dict[int | Corner | None, dict[str, Any]] = {}  # by slice or patch; under None, the volume's
        self._error, self._is_needed = marks.error, settings.chooses_by_region()

    def error_of(self, record: Record) -> SourceError | None:
        """Why its annotations leave a record out."""
        if self._error or not self._is_needed:
            return self._error
        try:
            self._regions = self._regions or self._find()
        except SourceError as error:
            self._error = error
        return self._error or left_out_by_roi(self._regions[record.level][REGION], self._settings)

    def labelled(self, record: Record) -> Iterator[Record]:
        """The record with its region; or, where its patches are chosen by theirs, each of those."""
        if not (self._regions and self._settings.patch_shape()):
            yield record._replace(labels=record.labels | self._regions.get(record.level, {}))
            return
        for corner, region in self._regions.items():
            if isinstance(corner, tuple) and not left_out_by_roi(region[REGION], self._settings):
                yield record._replace(id=patch_id(record.id, corner), labels=record.labels | region, patch=corner)

    def _find(self) -> dict[int | Corner | None, dict[str, Any]]:
        stack, layers, settings = self._stack, self._marks.layers, self._settings
        painting = Painting.of(self._classes, layers, planes_of_stack(stack), list(range(len(stack))))
        mask = painted(painting, stack[0].shape).values
        if settings.unit == "slice":
            return {level: self._region(plane) for level, plane in enumerate(mask)}
        regions: dict[int | Corner | None, dict[str, Any]] = {None: self._region(mask)}
        if size := settings.patch_shape():
            mask = plan_volume(volume_scan(stack), settings).apply_to_labels(mask, overwrite=True)
            regions |= {at: self._region(patch_of(mask, at, size)) for at in patch_corners(mask.shape, size)}
        return regions

    def _region(self, mask: np.ndarray) -> dict[str, Any]:
        return region_of(count_voxels(mask), self._classes)
