"""What a launch on Dataflow checks, sets and prints."""

import importlib.util
import os
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, TestOptions, WorkerOptions

from imaging_io import storage
from imaging_io.errors import UsageError
from transforms.core.job_settings import JobSettings

DISK_GB = 60  # Dataflow's 25 would not hold its own images and the download cache
_NOT_WAITING = ("template_location", "dry_run", "no_wait_until_finish")


def prepare(settings: JobSettings, options: PipelineOptions) -> None:
    cloud, workers = options.view_as(GoogleCloudOptions), options.view_as(WorkerOptions)
    needed = {"project": cloud.project, "region": cloud.region}
    needed["temp_location"] = cloud.temp_location or cloud.staging_location
    if missing := [f"--{name}" for name, value in needed.items() if not value]:
        raise UsageError(
            f"Dataflow needs {' and '.join(missing)}, as in "
            "--project=my-project --region=us-central1 --temp_location=gs://my-bucket/temp."
        )
    for name in ("temp_location", "staging_location"):
        # Beam would only warn, and then make a bucket of its own in the project.
        if (path := getattr(cloud, name)) and not (path.startswith("gs://") and "/" in path.removeprefix("gs://")):
            raise UsageError(f"Dataflow cannot use --{name}={path}. Give a folder such as gs://my-bucket/temp.")
    _check_paths(settings, has_image=bool(workers.sdk_container_image))
    if importlib.util.find_spec("google.cloud") is None:
        raise UsageError("Dataflow needs the gcp extra: pip install 'microtome[gcp]'.")
    workers.disk_size_gb = workers.disk_size_gb or DISK_GB


def _check_paths(settings: JobSettings, has_image: bool) -> None:
    """Refuses this machine's files, since workers would write a dataset to their own disks and lose it."""
    paths = settings.paths()
    # Only the launcher reads --like: workers get the settings that it stands for.
    if like := getattr(settings, "like", None):
        paths.remove(like)
    if has_image and (weights := getattr(settings, "encoder_weights", None)):  # the image may hold them
        paths.remove(weights)
    if not has_image and os.path.isdir(encoder := getattr(settings, "encoder", None) or ""):
        raise UsageError(
            f"Dataflow's workers cannot reach --encoder={encoder}, which is local. Give a hub id, or put that folder "
            "in an image and name it as --sdk_container_image."
        )
    for path in paths:
        if not storage.is_remote(path):
            raise UsageError(f"Dataflow's workers cannot reach {path}, which is local. Give a gs:// path.")


def only_submits(options: PipelineOptions) -> bool:
    return any(map(options.get_all_options().get, _NOT_WAITING))


def announce(result: Any, options: PipelineOptions) -> None:
    """Beam says what it launched only in a log that is off by default."""
    cloud = options.view_as(GoogleCloudOptions)
    if options.view_as(TestOptions).dry_run:
        print("Beam accepts the job. With --dry_run, it was not submitted.")
    elif cloud.template_location:
        print(f"Wrote the job to {cloud.template_location}.")
    else:
        link = (
            f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{result.job_id()}?project={cloud.project}"
        )
        print(f"Submitted job {result.job_id()}: {link}", flush=True)
