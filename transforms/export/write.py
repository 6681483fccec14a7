"""Writes each slide's files in parallel, and then the tables."""

import json
from collections.abc import Iterator, Mapping, Sequence

import apache_beam as beam

from imaging_io import storage
from transforms.core.step import Gather, Step
from transforms.export import output
from transforms.export.clam import Clam
from transforms.export.file_names import check_slide_ids
from transforms.export.layout import ToolLayout
from transforms.export.settings import ExportSettings
from transforms.export.source import BagSource, ExportedSlide
from transforms.export.stamp import StampTool
from transforms.export.trident import Trident

_LAYOUTS: dict[str, type[ToolLayout]] = {"trident": Trident, "clam": Clam, "stamp": StampTool}


class ExportBags(beam.PTransform):
    """Applied to the pipeline. What the index can show to be wrong is refused here, before anything is written."""

    def __init__(self, settings: ExportSettings) -> None:
        super().__init__()
        source = BagSource.open(settings.folder)
        output.check_output(settings)
        self.slides = source.slides()
        check_slide_ids((slide.id for slide in self.slides), source.folder)
        self._layout = _LAYOUTS[settings.to](source, settings)
        self.tables = self._layout.tables(self.slides)
        if failed := source.manifest.sources.get("failed"):
            self.tables.notes.append(f"The dataset lacks {failed:,} failed source(s); see its sources.csv.")

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[None]:
        layout, folder = self._layout, self._layout.settings.output
        files = [*self.tables.files, *(path for slide in self.slides for path in layout.paths(slide))]
        return (
            begin
            | beam.Impulse()
            | "Claim" >> Step(folder, _claim, folder, files, self.slides)
            | beam.Reshuffle()
            | "Write" >> Step(folder, _write, layout)
            | "Finish" >> Gather(folder, _finish, layout, files, self.tables.files)
        )


def _claim(_: bytes, folder: str, files: Sequence[str], slides: Sequence[ExportedSlide]) -> Iterator[ExportedSlide]:
    output.claim(folder, files)
    yield from slides


def _write(slide: ExportedSlide, layout: ToolLayout) -> Iterator[int]:
    vectors, corners = layout.source.bag(slide)
    for path, data in zip(layout.paths(slide), layout.contents(slide, vectors, corners), strict=True):
        storage.write_bytes(storage.join(layout.settings.output, path), data)
    yield len(vectors)


def _finish(
    counts: Sequence[int], layout: ToolLayout, files: Sequence[str], tables: Mapping[str, bytes]
) -> Iterator[None]:
    folder, source = layout.settings.output, layout.source
    for name, data in tables.items():
        storage.write_bytes(storage.join(folder, name), data)
    facts = {"to": layout.settings.to, "encoder": source.encoder, "encoder_recipe": json.loads(source.recipe)}
    output.finish(folder, files, facts | {"slides": len(counts), "vectors": sum(counts)})
    yield None
