"""One run of a job that writes a dataset: the launcher's checks of the output folder, and names for its work."""

import functools
import hashlib
import json
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import apache_beam as beam

import imaging_io
from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.manifest import MARKER, WORK_FOLDER, Manifest
from transforms.job_settings import DatasetSettings
from transforms.step import Gather, Step, storage_options

_runs: weakref.WeakKeyDictionary[beam.Pipeline, dict[str, "Run"]] = weakref.WeakKeyDictionary()


class DatasetExistsError(UsageError):
    """The output holds a finished dataset, and --mode says to leave it."""


@dataclass(frozen=True)
class Run:
    settings: Any  # the job's own subclass of DatasetSettings
    folder: str
    generation: int
    # Hashes all that shapes the records, the sources aside. Runs that share it can finish each other's work.
    fingerprint: str
    appending: bool

    @staticmethod
    def of(pipeline: beam.Pipeline, settings: DatasetSettings) -> "Run":
        """The run that this pipeline makes with these settings. The first call checks and claims the output."""
        runs, output = _runs.setdefault(pipeline, {}), storage.absolute(settings.output)
        if output not in runs:
            storage.configure(storage_options(pipeline.options))
            runs[output] = _start(settings, output)
            if settings.plan_only:
                weakref.finalize(pipeline, shutil.rmtree, runs[output].folder, ignore_errors=True)
        if runs[output].settings != settings:
            raise UsageError(f"The transforms that write {output} were given different settings. Give all the same.")
        return runs[output]

    def step(self, fn: Callable[..., Iterable[Any]], *args: Any, yields: Any = Any) -> Step:
        """A transform that calls `fn(run, element, *args)` and emits what it yields."""
        return Step(self.folder, functools.partial(fn, self), *args, yields=yields)

    def gather(self, fn: Callable[..., Iterable[Any]], *args: Any) -> Gather:
        """A transform that calls `fn(run, elements, *args)` once, with all of the elements."""
        return Gather(self.folder, functools.partial(fn, self), *args)

    def unit_name(self, *identity: Any) -> str:
        """Names a unit by all else that shapes its records: its files, region, labels and split, as JSON values."""
        return digest(self.fingerprint, *identity)

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def work_path(self, *names: str) -> str:
        return self.path(WORK_FOLDER, self.fingerprint, *names)

    def note(self, topic: str, facts: Mapping[str, Any]) -> None:
        """Leaves facts for dataset.json. The sentences under `notes` also reach the summary and the report."""
        storage.write_bytes(self.work_path("facts", f"{topic}.json"), json.dumps(facts).encode())

    def noted(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"notes": []}
        for file in sorted(storage.walk(self.work_path("facts"))):
            if file.path.endswith(".json"):
                topic = json.loads(storage.read_bytes(file.path))
                facts |= topic | {"notes": facts["notes"] + topic.get("notes", [])}
        return facts


def digest(*values: Any) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=10).hexdigest()


def _start(settings: DatasetSettings, output: str) -> Run:
    standing = Manifest.read(output)
    if standing is None:
        _check_is_ours(output)
    elif settings.mode == "append":
        _check_appendable(settings, standing, output)
    elif settings.mode != "overwrite" and not settings.plan_only:
        raise DatasetExistsError(
            f"{output} already holds a finished dataset. Use another --output, or --mode=overwrite, append or ignore."
        )
    generation = standing.generation + 1 if standing else 0
    # Unnamed custom steps may have changed since the last attempt, so their work is never reused.
    recipe = settings.recipe_version or uuid.uuid4().hex
    fingerprint = digest(settings.values("records", "remedy"), _code_version(), generation, recipe)
    folder = tempfile.mkdtemp(prefix="microtome-plan-") if settings.plan_only else output
    run = Run(settings, folder, generation, fingerprint, appending=standing is not None and settings.mode == "append")
    try:
        storage.write_bytes(run.path(MARKER), b"This folder holds a Microtome dataset, or part of one.\n")
    except (PermissionError, NotADirectoryError) as error:
        raise UsageError(f"Cannot write to {output}: {error.strerror}. Use another --output.") from None
    return run


def _check_is_ours(output: str) -> None:
    if storage.stat(output):
        raise UsageError(f"--output: {output} is a file. Name a new or empty folder.")
    if storage.stat(storage.join(output, MARKER)) is None:
        for file in storage.walk(output):
            if not file.path.startswith(storage.join(output, MARKER)):  # all that an early kill may leave
                raise UsageError(
                    f"--output: {output} holds files that Microtome did not write, such as {file.path}. "
                    "Name a new or empty folder."
                )


def _check_appendable(settings: DatasetSettings, standing: Manifest, output: str) -> None:
    if "repacked_from" in standing.facts:
        raise UsageError(f"{output} was made by repack. Append to the dataset that it came from, and repack that.")
    if standing.kind != settings.kind:
        raise UsageError(
            f"{output} holds {standing.kind}, so {settings.kind} cannot be appended. Use another --output."
        )
    changes = [
        f"--{name} was {standing.settings.get(name)!r} and is now {value!r}"
        for name, value in settings.values("records").items()
        if standing.settings.get(name, value) != value
    ]
    if changes:
        raise UsageError(
            f"--mode=append needs the settings that made {output}, but {'; '.join(changes)}. "
            "Restore them, or use --mode=overwrite."
        )


@functools.cache
def _code_version() -> str:
    sources = hashlib.blake2b()
    for package in (Path(imaging_io.__file__).parent, Path(__file__).parent):
        for path in sorted(package.rglob("*.py")):
            sources.update(path.read_bytes())
    return sources.hexdigest()
