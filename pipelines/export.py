"""Writes a dataset's embeddings, labels and splits in the layout of TRIDENT, CLAM or STAMP."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from imaging_io.errors import JobError
from pipelines.cli import launch
from transforms.export.settings import ExportSettings

if TYPE_CHECKING:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    from transforms.export.write import ExportBags


def build(pipeline: "beam.Pipeline", settings: ExportSettings) -> "ExportBags":
    # Imported here, so that --help does not wait for Beam.
    from transforms.export.write import ExportBags

    export = ExportBags(settings)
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
        print(f"Wrote {len(export.slides):,} slide(s) and {', '.join(export.tables.files)} to {settings.output}")
    return launch.EXIT_OK


def main(argv: Sequence[str] | None = None) -> int:
    return launch.run_command("export", __doc__, ExportSettings, run, argv)


if __name__ == "__main__":
    launch.leave(main())
