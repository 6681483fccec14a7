"""Writes each slide's or volume's files in parallel, and then the tables."""

import pickle
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam

from imaging_io import storage
from transforms.core.step import Gather, Step
from transforms.export import output
from transforms.export.layout import ToolLayout
from transforms.export.settings import ExportSettings

# By name, so that a job imports only its own layout's libraries.
_LAYOUTS = {
    "trident": "trident:Trident",
    "clam": "clam:Clam",
    "stamp": "stamp:StampTool",
    "nifti": "nifti:NiftiFiles",
    "nnunet": "nnunet:NnUNet",
}


class ExportDataset(beam.PTransform):
    """Applied to the pipeline. What the index can show to be wrong is refused here, before anything is written."""

    def __init__(self, settings: ExportSettings) -> None:
        super().__init__()
        self.layout: ToolLayout[Any] = pkgutil.resolve_name(f"transforms.export.{_LAYOUTS[settings.to]}")(settings)
        output.check_output(settings)
        self.items = self.layout.items()
        self.tables = self.layout.tables(self.items)
        if failed := self.layout.source.manifest.sources.get("failed"):
            self.tables.notes.append(f"The dataset lacks {failed:,} failed source(s); see its sources.csv.")

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[None]:
        layout, folder = self.layout, self.layout.settings.output
        files = [*self.tables.files, *(path for item in self.items for path in layout.paths(item))]
        # Beam would otherwise hold several copies of every item's objects, at 15 KB for each patch of a volume.
        items = list(map(pickle.dumps, self.items))
        return (
            begin
            | beam.Impulse()
            | "Claim" >> Step(folder, _claim, folder, files, items)
            | beam.Reshuffle()
            | "Write" >> Step(folder, _write, layout)
            | "Finish" >> Gather(folder, _finish, layout, files, self.tables.files)
        )


def _claim(_: bytes, folder: str, files: Sequence[str], items: Sequence[bytes]) -> Iterator[bytes]:
    output.claim(folder, files)
    yield from items


def _write(item: bytes, layout: ToolLayout[Any]) -> Iterator[int]:
    yield layout.write(pickle.loads(item))


def _finish(
    counts: Sequence[int], layout: ToolLayout[Any], files: Sequence[str], tables: Mapping[str, bytes]
) -> Iterator[None]:
    for name, data in tables.items():
        storage.write_bytes(layout.in_output(name), data)
    facts = {"to": layout.settings.to, f"{layout.noun}s": len(counts), **layout.facts(sum(counts))}
    output.finish(layout.settings.output, files, facts)
    yield None
