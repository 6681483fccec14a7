"""Deletes the files that a dataset no longer needs."""

import re
from collections.abc import Iterable

from imaging_io.dataset.manifest import MARKER, WORK_FOLDER, Manifest
from imaging_io.storage.local import TEMPORARY_SUFFIX
from transforms.core.folder import delete_files, final_name, list_files
from transforms.core.run import Run

_NAME = r"(\d+_)?[0-9a-f]{20}"
_OF_ONE_RUN = re.compile(
    rf"([^/]+)/\1-{_NAME}-\d+\.(tfrecord|parquet|tar)|index/(index|_sources)-{_NAME}((-\d+)?\.parquet|\.jsonl)"
    rf"|_patients-{_NAME}\.json"
)
_OF_EVERY_RUN = ("dataset.json", "sources.csv", "report.html", "README.md")
_GENERATION = re.compile(r"[-/](\d+)_[0-9a-f]{20}\b")


def sweep(run: Run, manifest: Manifest, names: Iterable[str]) -> None:
    """Of these files, deletes ours that the manifest does not list, and the work of runs that have no share in it."""
    listed = {*manifest.files(), manifest.link}
    kept_work = (MARKER, *(f"{WORK_FOLDER}/{fingerprint}/" for fingerprint in manifest.facts["runs"]))

    def is_stale_work(name: str) -> bool:
        return name.startswith(f"{WORK_FOLDER}/") and ("/launches/" in name or not name.startswith(kept_work))

    stale = (name for name in names if name not in listed and (_is_ours(name) or is_stale_work(name)))
    delete_files([run.path(name) for name in stale])


def sweep_late(run: Run) -> None:
    """Cleans up after a run that another has overtaken. Files of later generations stay: a job may be writing them."""
    names = [name for name in list_files(run.folder) if _generation(name) <= run.generation and not _is_shared(name)]
    if (manifest := Manifest.read(run.folder)) and manifest.generation >= run.generation:
        sweep(run, manifest, names)


def _is_ours(name: str) -> bool:
    """A run's own file, or a half-written one of any run. Nothing else outside _work/ is ever deleted."""
    final = final_name(name)
    return bool(_OF_ONE_RUN.fullmatch(final)) or (final != name and final in _OF_EVERY_RUN)


def _generation(name: str) -> int:
    return int(found[1]) if (found := _GENERATION.search(name)) else -1


def _is_shared(name: str) -> bool:
    """A half-written file whose name does not say whose it is."""
    return name.endswith(TEMPORARY_SUFFIX) and _generation(name) < 0
