"""Datasets for the loader and repack benchmarks, made by the real writer from a few images used over and over."""

from collections.abc import Callable
from pathlib import Path

import apache_beam as beam
import numpy as np

from imaging_io.dataset.encodings import EncodedArray, encode_array
from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import IMAGE, Feature
from imaging_io.dataset.shards import EncodedRecord
from pipelines.demo_slides import draw_tissue
from pipelines.local_runner import LocalRunner
from transforms.cohort.splits import group_key
from transforms.core.batch import Batch, Outcome
from transforms.core.chain import ChainStart, Reading
from transforms.core.run import Run
from transforms.core.sample import Sample
from transforms.output.records import EncodedBatch
from transforms.output.write import WriteDataset
from transforms.slides.settings import SlideSettings

FEATURES = {
    "slide_id": Feature("bytes"),
    **dict.fromkeys(("x", "y"), Feature("int64")),
    **dict.fromkeys(("mpp", "tissue"), Feature("float")),
    "grade": Feature("int64", classes=(0, 1, 2), label=True),
}


def tissue_images(side: int = 256) -> list[np.ndarray]:
    section = draw_tissue(2048, 2048)
    return [section[y : y + side, x : x + side] for y in range(512, 1536, 256) for x in range(512, 1536, 256)]


def ct_images() -> list[np.ndarray]:
    """As large as the rsna preset's. Raw pixels cost the same whatever they show."""
    return list(np.random.default_rng(0).random((4, 224, 224, 3), np.float32))


def slide_batch(slide: int, count: int, images: list[np.ndarray]) -> Batch:
    name = f"slide-{slide:05}"
    source = f"/data/cohort/{name}.svs"
    shared = {"slide_id": name, "mpp": 0.5, "tissue": 0.9, "grade": slide % 3}
    samples = tuple(
        Sample(images[n % len(images)], {"id": f"{name}_{n}", "x": n % 99 * 256, "y": n // 99 * 256, **shared}, source)
        for n in range(count)
    )
    group = group_key("patient", name)
    return Batch(
        (Outcome(source),),
        part=slide,
        unit=f"{slide:020x}",
        split="train",
        group=group,
        samples=samples,
        features=FEATURES,
    )


def with_stored_images(batch: Batch, stored: list[EncodedArray]) -> EncodedBatch:
    """Spares the writer from encoding the same few images again for each record."""
    records = [
        EncodedRecord(sample.features, {IMAGE: stored[n % len(stored)]}, sample.source)
        for n, sample in enumerate(batch.samples)
    ]
    return EncodedBatch.of(batch, records)


def marked(image: np.ndarray, slide: int) -> np.ndarray:
    """With a top row of that slide's own, or all slides would be taken for copies of one."""
    return np.vstack([np.random.default_rng(slide).integers(0, 256, image[:1].shape).astype(image.dtype), image[1:]])


class ReadDrawn(ChainStart):
    """A reader of slides that do not exist."""

    def __init__(self, settings: SlideSettings, batch_of: Callable[[int], Batch]) -> None:
        super().__init__(settings, Reading(type(self).__name__, "RGB", ()))
        self._batch_of = batch_of

    def expand(self, slides: beam.PCollection[int]) -> beam.PCollection[Batch]:
        return slides | beam.Map(self._batch_of)


def make_dataset(
    folder: Path, images: list[np.ndarray], encoding: str, slides: int, per_slide: int, format: str = "tfrecord"
) -> Path:
    settings = SlideSettings(input="none", output=folder, encoding=encoding, format=format)

    def batch_of(slide: int) -> Batch:
        stored = [encode_array(marked(image, slide), "intensities", encoding) for image in images]
        return with_stored_images(slide_batch(slide, per_slide, images), stored)

    with beam.Pipeline(LocalRunner()) as pipeline:
        pipeline | beam.Create(range(slides)) | ReadDrawn(settings, batch_of) | WriteDataset(settings)
        groups = [slide_batch(slide, 0, images).group for slide in range(slides)]
        Run.of(pipeline, settings).note_link(Link({group: group for group in groups}))  # repack's new splits need it
    return folder
