"""Turns DICOM CT and a table of labels into a dataset of slices or volumes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipelines.cli.dataset_job import dataset_command
from pipelines.cli.launch import leave
from pipelines.cli.lean_import import hiding
from transforms.dicom.settings import DicomSettings

if TYPE_CHECKING:
    import apache_beam as beam


def build(pipeline: "beam.Pipeline", settings: DicomSettings) -> None:
    # Imported here, so that --help does not wait for Beam.
    with hiding("requests"):  # pydicom would import it, only to download its sample files
        from transforms import Embed, HounsfieldRescale, ReadDicom, ReadLabels, Resize, Window, WriteDataset

    scans = pipeline | ReadDicom(settings, pipeline | ReadLabels(settings))
    samples = scans | HounsfieldRescale(settings) | Resize(settings) | Window(settings)
    (samples | Embed(settings) if settings.encoder else samples) | WriteDataset(settings)


def main(argv: Sequence[str] | None = None) -> int:
    return dataset_command("dicom", __doc__, DicomSettings, build, argv)


if __name__ == "__main__":
    leave(main())
