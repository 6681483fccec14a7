"""Turns NIfTI or NRRD scans and their label maps into a dataset of slices, volumes or patches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipelines.cli.dataset_job import dataset_command
from pipelines.cli.launch import leave
from transforms.nifti.settings import NiftiSettings

if TYPE_CHECKING:
    import apache_beam as beam


def build(pipeline: "beam.Pipeline", settings: NiftiSettings) -> None:
    # Imported here, so that --help does not wait for Beam.
    from transforms import Embed, HounsfieldRescale, ListInputs, ReadLabels, ReadNifti, Resize, Window, WriteDataset

    labels = pipeline | ReadLabels(settings)
    scans = pipeline | ListInputs(settings) | ReadNifti(settings, labels)
    samples = scans | HounsfieldRescale(settings) | Resize(settings) | Window(settings)
    (samples | Embed(settings) if settings.encoder else samples) | WriteDataset(settings)


def main(argv: Sequence[str] | None = None) -> int:
    return dataset_command("nifti", __doc__, NiftiSettings, build, argv)


if __name__ == "__main__":
    leave(main())
