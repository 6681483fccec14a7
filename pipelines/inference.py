"""A new scan's records, made as a finished dataset's were."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from typing import Any

from imaging_io import storage
from imaging_io.dataset.ledger import read_ledger
from imaging_io.dataset.manifest import Manifest, finished_manifest
from imaging_io.errors import SourceError, UsageError
from pipelines.cli import launch
from transforms.core.like import model_manifest

PathLike = str | os.PathLike[str]
_FIXED = ("input", "output", "mode", "plan_only")


def preprocess(
    path: PathLike | Sequence[PathLike], *, like: PathLike, options: Sequence[str] = (), **settings: Any
) -> list[dict[str, Any]]:
    """The records that the job which made the dataset `like` gives for a slide or a series, as `open_dataset` would.

    `settings` beat the dataset's. `options` are Beam's flags for storage, such as --s3_endpoint_url.
    Raises SourceError where a source fails or none gives a record, and UsageError for bad settings.
    """
    # Imported here: `python -m pipelines.wsi` imports this module first, and --help must not wait for Beam.
    import apache_beam as beam

    from imaging_io import open_dataset
    from pipelines.cli.beam_options import beam_options
    from pipelines.local_runner import LocalRunner

    if fixed := [name for name in _FIXED if name in settings]:
        raise UsageError(f"preprocess writes no dataset, so it takes no {fixed[0]}. For one, run the job with --like.")
    pipeline_options = beam_options(options)
    launch.configure_storage(pipeline_options)
    manifest = model_manifest(like_folder := storage.absolute(os.fspath(like)))
    settings_class, build = _job_of(like_folder, manifest)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)  # a list, so that no comma splits a name
    with tempfile.TemporaryDirectory(prefix="microtome-") as folder:
        resolved = settings_class(input=paths, output=folder, like=like, **settings)
        pipeline = beam.Pipeline(LocalRunner(resolved.workers), pipeline_options)
        with _keeping_encoder(manifest):
            build(pipeline, resolved)
            launch.run_pipeline(pipeline)
        _check_sources(folder, finished_manifest(folder))
        return list(open_dataset(folder))


def _keeping_encoder(manifest: Manifest) -> contextlib.AbstractContextManager[None]:
    if not (encoder := manifest.pixels.get("encoder")):
        return contextlib.nullcontext()
    from transforms.embed.kept import keeping_model

    return keeping_model(encoder["weights"])


def _job_of(like: str, manifest: Manifest) -> tuple[Any, Any]:
    from pipelines import dicom, nifti, wsi

    jobs = {
        "slides": (wsi.SlideSettings, wsi.build),
        "dicom": (dicom.DicomSettings, dicom.build),
        "nifti": (nifti.NiftiSettings, nifti.build),
    }
    if (kind := manifest.kind) not in jobs:
        raise UsageError(f"{like} holds {kind}, but preprocess reads {', '.join(jobs)}. Run its job with --like.")
    return jobs[kind]


def _check_sources(folder: str, manifest: Manifest) -> None:
    if manifest.records() and not manifest.too_many_failed:
        return
    rows = read_ledger(storage.join(folder, manifest.ledger))
    worst = min(rows, key=lambda row: ("failed", "empty", "skipped", "ok").index(row["status"]))
    raise SourceError(worst["reason"], f"{worst['source']}: {worst['detail']}", worst["status"])
