"""Deletes the files that a dataset no longer needs."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from imaging_io import storage
from imaging_io.dataset.manifest import MARKER, WORK_FOLDER, Manifest
from transforms.core.run import Run

_NAME = r"(\d+_)?[0-9a-f]{20}"
# Every name that a run writes outside _work/, whole or half-written. Nothing else is ever deleted.
_OURS = re.compile(
    rf"(([^/]+)/\2-{_NAME}-\d+\.(tfrecord|parquet|tar)|index/(index|_sources)-{_NAME}((-\d+)?\.parquet|\.jsonl)"
    rf"|_patients-{_NAME}\.json)(\.\w+\.partial)?|(dataset\.json|sources\.csv|report\.html|README\.md)\.\w+\.partial"
)
_GENERATION = re.compile(r"[-/](\d+)_[0-9a-f]{20}\b")


def list_output(run: Run) -> set[str]:
    return {file.path.removeprefix(f"{run.folder}/") for file in storage.walk_within(run.folder) if not file.obstacle}


def sweep(run: Run, manifest: Manifest, names: Iterable[str]) -> None:
    """Of these files, deletes ours that the manifest does not list, and the work of runs that have no share in it."""
    listed = {*manifest.files(), manifest.link}
    kept_work = (MARKER, *(f"{WORK_FOLDER}/{fingerprint}/" for fingerprint in manifest.facts["runs"]))

    def is_stale_work(name: str) -> bool:
        return name.startswith(f"{WORK_FOLDER}/") and ("/launches/" in name or not name.startswith(kept_work))

    stale = [run.path(name) for name in names if name not in listed and (_OURS.fullmatch(name) or is_stale_work(name))]
    storage.delete(stale)
    if not storage.is_remote(run.folder):
        for folder in {os.path.dirname(path) for path in stale}:
            with suppress(OSError):
                os.removedirs(folder)  # only as far as they are empty


def sweep_late(run: Run) -> None:
    """After some commit, when a job that builds on it may be writing. Only this run's generation is surely over."""
    names = [name for name in list_output(run) if _generation(name) <= run.generation and not _is_shared(name)]
    if (manifest := Manifest.read(run.folder)) and manifest.generation >= run.generation:
        sweep(run, manifest, names)


def _generation(name: str) -> int:
    return int(found[1]) if (found := _GENERATION.search(name)) else -1


def _is_shared(name: str) -> bool:
    """A half-written file whose name does not say whose it is."""
    return name.endswith(".partial") and _generation(name) < 0
