"""Projects a table's columns, or a dataset's embeddings or images, on their principal components."""

import functools
import importlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from imaging_io import storage
from imaging_io.errors import JobError
from pipelines.cli import launch
from transforms.pca.settings import PCASettings

if TYPE_CHECKING:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    from transforms.pca.chunks import Source


def build(pipeline: "beam.Pipeline", settings: PCASettings) -> "Source":
    # Imported here, so that --help does not wait for Beam.
    from transforms import AssembleFeatures, FitPCA, ProjectPCA, Standardize, WriteScores

    assemble = AssembleFeatures(settings)
    launch.start_workers(pipeline, warm_up=functools.partial(importlib.import_module, "transforms.pca.plot"))
    features = pipeline | assemble
    model = None if settings.model else features | Standardize(settings) | FitPCA(settings)
    features | ProjectPCA(settings, model) | WriteScores(settings)
    return assemble.source


def run(settings: PCASettings, options: "PipelineOptions") -> int:
    pipeline = launch.new_pipeline(settings, options)
    source = build(pipeline, settings)
    widths = source.columns.widths
    chosen = [f"{name} ({width} values)" if width else name for name, width in widths.items()]
    print(*source.notes, f"Columns: {', '.join(chosen)}", sep="\n", flush=True)
    if launch.run_pipeline(pipeline):
        _print_summary(settings)
    return launch.EXIT_OK


def _print_summary(settings: PCASettings) -> None:
    from transforms.pca.model import MODEL_NAME

    path = storage.join(settings.output, MODEL_NAME)
    if storage.stat(path) is None:
        raise JobError(f"The job left no results in {settings.output}. Every worker must see that same folder.")
    stored = json.loads(storage.read_bytes(path))
    fitted = f"Applied {settings.model}" if settings.model else f"Fitted on {stored['fitted_rows']:,} rows"
    print(f"{fitted}, and projected {stored['projected_rows']:,} rows.")
    if stored["dropped_rows"]:
        print(f"Dropped {stored['dropped_rows']:,} row(s) with a missing or non-numeric cell.")
    shares = (f"pc{number} {share:.8f}" for number, share in enumerate(stored["explained_variance_ratio"], 1))
    print(f"Explained variance ratio: {', '.join(shares)}")
    print(f"Wrote scores/, pca.png and {MODEL_NAME} to {settings.output}")


def main(argv: Sequence[str] | None = None) -> int:
    return launch.run_command("pca", __doc__, PCASettings, run, argv)


if __name__ == "__main__":
    launch.leave(main())
