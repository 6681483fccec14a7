"""Plain NIfTI files, in a folder for each array."""

import json
from collections.abc import Sequence

from imaging_io.nifti.writing import write_nifti
from transforms.core.split_names import FOLD
from transforms.export.layout import ToolLayout, ToolTables
from transforms.export.settings import ExportSettings
from transforms.export.tables import csv_file
from transforms.export.volume_source import ExportedVolume, VolumeSource

EXTENSION = ".nii.gz"
_TRACING = ("id", "source", "study_uid", "series_uid")  # the columns that lead back from a case to its scan


class NiftiFiles(ToolLayout[ExportedVolume]):
    noun = "volume"
    source: VolumeSource

    def __init__(self, settings: ExportSettings) -> None:
        super().__init__(settings)
        self.source = VolumeSource(settings.folder)

    def items(self) -> list[ExportedVolume]:
        return self.source.volumes()

    def paths(self, volume: ExportedVolume) -> list[str]:
        return [f"{array}/{volume.case}{EXTENSION}" for array in self.source.arrays]

    def write(self, volume: ExportedVolume) -> int:
        for array, path in zip(self.source.arrays, self.paths(volume), strict=True):
            write_nifti(self.in_output(path), self.source.read(volume, array), volume.row["affine"])
        return 1

    def tables(self, volumes: Sequence[ExportedVolume]) -> ToolTables:
        tables = ToolTables({"volumes.csv": self.volumes_csv(volumes)})
        arrays = self.source.arrays.items()
        if rows := [(array, *named) for array, feature in arrays for named in enumerate(feature.classes or ())]:
            tables.files["classes.csv"] = csv_file(["array", "value", "class"], (), rows)
        return tables

    def volumes_csv(self, volumes: Sequence[ExportedVolume]) -> bytes:
        """A label with a value for each plane is a JSON list."""
        labels = self.source.labels
        tracing = [name for name in _TRACING if name in volumes[0].row and name not in labels]
        cells = (
            [one.case, one.patient, one.split, one.fold, *(one.row[name] for name in (*tracing, *labels))]
            for one in volumes
        )
        rows = ([json.dumps(cell) if isinstance(cell, list) else cell for cell in row] for row in cells)
        return csv_file(["case", "patient", "split", FOLD, *tracing], labels, rows)
