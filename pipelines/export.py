"""Writes a dataset with its labels and splits for another tool: TRIDENT, CLAM, STAMP, nnU-Net, or as NIfTI."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from imaging_io.errors import JobError
from pipelines.cli import launch
from transforms.export.settings import ExportSettings

if TYPE_CHECKING:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    from transforms.export.write import ExportDataset


def build(pipeline: "beam.Pipeline", settings: ExportSettings) -> "ExportDataset":
    # Imported here, so that --help does not wait for Beam.
    from transforms.export.write import ExportDataset

    export = ExportDataset(settings)
    pipeline | export
    return export


def run(settings: ExportSettings, options: "PipelineOptions") -> int:
    from transforms.export.output import is_finished

    pipeline = launch.new_pipeline(settings, options)
    export = build(pipeline, settings)
    for note in export.tables.notes:
        print(note, flush=True)
    if launch.run_pipeline(pipeline):
        if not is_finished(settings.output):
            raise JobError(f"The job left no export in {settings.output}. Every worker must see that same folder.")
        items = f"{len(export.items):,} {export.layout.noun}(s)"
        print(f"Wrote {items} and {', '.join(export.tables.files)} to {settings.output}")
    return launch.EXIT_OK


def main(argv: Sequence[str] | None = None) -> int:
    return launch.run_command("export", __doc__, ExportSettings, run, argv)


if __name__ == "__main__":
    launch.leave(main())
