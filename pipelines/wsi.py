"""Turns whole-slide images and a table of labels into a dataset of stain-normalised tissue samples."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipelines.cli.dataset_job import dataset_command
from pipelines.cli.launch import leave
from transforms.slides.settings import SlideSettings

if TYPE_CHECKING:
    import apache_beam as beam


def build(pipeline: "beam.Pipeline", settings: SlideSettings) -> None:
    # Imported here, so that --help does not wait for Beam.
    from transforms import Embed, ListInputs, ReadLabels, ReadSlide, StainNormalize, TileAndFilter, WriteDataset

    labels = pipeline | ReadLabels(settings)
    slides = pipeline | ListInputs(settings) | ReadSlide(settings, labels)
    samples = slides | TileAndFilter(settings) | StainNormalize(settings)
    (samples | Embed(settings) if settings.encoder else samples) | WriteDataset(settings)


def main(argv: Sequence[str] | None = None) -> int:
    return dataset_command("wsi", __doc__, SlideSettings, build, argv)


if __name__ == "__main__":
    leave(main())
