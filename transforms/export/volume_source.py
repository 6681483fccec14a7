"""A dataset of volumes or patches, seen as one case for each record."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from imaging_io.dataset.arrays import decoded_arrays
from imaging_io.dataset.encodings import AXES
from imaging_io.dataset.manifest import IMAGE, Feature, array_features, location_columns
from imaging_io.dataset.rows import IndexRows
from imaging_io.errors import UsageError
from imaging_io.nifti.writing import MAX_SIDE
from transforms.core.split_names import FOLD
from transforms.export.file_names import case_names
from transforms.export.source import ExportSource
from transforms.volumes.features import PATCH_CORNER


@dataclass(frozen=True)
class ExportedVolume:
    case: str  # names its files
    row: Mapping[str, Any]  # of the index
    channels: Sequence["ExportedVolume"] = ()  # the records that are its further channels, after `as_cases`

    @property
    def patient(self) -> str:
        return self.row["group"]

    @property
    def split(self) -> str:
        return self.row["split"]

    @property
    def fold(self) -> int | None:
        return self.row.get(FOLD)

    def lies_with(self, other: "ExportedVolume") -> bool:
        is_alike = all(self.row[name] == other.row[name] for name in ("depth", "height", "width", "split"))
        return is_alike and np.allclose(self.row["affine"], other.row["affine"], atol=1e-3)


class VolumeSource(ExportSource):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        if self.manifest.kind == "slides":
            raise UsageError(f"{folder} holds slides, but this layout is for volumes. Use --to=trident, clam or stamp.")
        if "depth" not in self.manifest.features:
            raise UsageError(f"{folder} holds slices, but this layout is for volumes. Make it with --unit=volume.")
        if not self.arrays:
            raise UsageError(f"{folder} stores no image or mask. Make it again without --store.")
        if None in (feature.shape[-1] for feature in self.arrays.values()):
            raise UsageError(f"The volumes of {folder} differ in their channels. Give them all the same.")

    @property
    def arrays(self) -> dict[str, Feature]:
        """Those that lie on the volume's grid, the image first."""
        on_grid = {name: one for name, one in array_features(self.manifest.features).items() if len(one.shape) == 4}
        return dict(sorted(on_grid.items(), key=lambda item: item[0] != IMAGE))

    def volumes(self) -> list[ExportedVolume]:
        """In the order of their ids."""
        rows = IndexRows.read(self.folder, self.manifest).sort_by(["id"]).table().to_pylist()
        for row in rows:
            self._check(row)
        return list(map(ExportedVolume, case_names([row["id"] for row in rows], self.folder), rows))

    def as_cases(self, volumes: Sequence[ExportedVolume]) -> list[ExportedVolume]:
        """Joins the records that are the channels of one case. In DICOM, `stack` numbers scans of their own."""
        stacks = sorted({volume.row["stack"] for volume in volumes}) if self.manifest.kind == "nifti" else []
        if len(stacks) < 2:
            return list(volumes)
        cases = defaultdict[tuple[Any, ...], list[ExportedVolume]](list)
        for volume in sorted(volumes, key=lambda volume: volume.row["stack"]):
            cases[volume.row["series_uid"], *volume.row.get(PATCH_CORNER, ())].append(volume)
        for first, *others in cases.values():
            if (own := [one.row["stack"] for one in (first, *others)]) != stacks:
                raise self.refusal(
                    first.row,
                    f"is of a case with the channels {own}, but the dataset has {stacks}. Append the missing ones, or "
                    "make the dataset again without that case.",
                )
            if not all(map(first.lies_with, others)):
                raise self.refusal(
                    first.row,
                    "has another grid or split than its case's other channels. Register them to one grid, and give "
                    "them one patient.",
                )
        return [replace(first, channels=others) for first, *others in cases.values()]

    def read(self, volume: ExportedVolume, array: str) -> np.ndarray:
        """(depth, height, width, channels)."""
        row = pa.table({name: [volume.row[name]] for name in ("shard", *AXES, *location_columns(array))})
        return next(decoded_arrays(self.folder, row, {array: self.manifest.features[array]}))[0]

    def refusal(self, row: Mapping[str, Any], cause: str) -> UsageError:
        return UsageError(f"The volume {row['id']!r} of {self.folder}, from {row['source']}, {cause}")

    def _check(self, row: Mapping[str, Any]) -> None:
        affine = np.array(row.get("affine") or (), float)
        if not (affine.size == 16 and np.isfinite(affine).all() and np.linalg.det(affine.reshape(4, 4)[:3, :3])):
            raise self.refusal(
                row,
                "has no usable affine, so its place in the patient is unknown. A step of your own that crops a volume "
                "must set `affine` anew; or leave the cropping to --size and --patch_size.",
            )
        if max(row["depth"], row["height"], row["width"]) > MAX_SIDE:
            raise self.refusal(row, f"has a side past NIfTI's {MAX_SIDE:,} voxels. Use a coarser --spacing.")
