"""One run of a job that writes a dataset: the launcher's checks of the output folder, and names for its work."""

import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import apache_beam as beam

import imaging_io
from imaging_io import storage
from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import MARKER, WORK_FOLDER, Manifest, stays_inside
from imaging_io.errors import UsageError
from imaging_io.storage.local import locked
from transforms.core.folder import refuse_foreign_files
from transforms.core.job_settings import DatasetSettings
from transforms.core.step import Gather, Step, storage_options
from transforms.core.writers import Writers

S = TypeVar("S", bound=DatasetSettings)
PACKAGES = ("pipelines", "transforms", "imaging_io")
JOB_LOCK, COMMIT_LOCK = f"{MARKER}.job", f"{MARKER}.commit"
_AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB

_runs: weakref.WeakKeyDictionary[beam.Pipeline, dict[str, "Run"]] = weakref.WeakKeyDictionary()


class DatasetExistsError(UsageError):
    """The output holds a finished dataset, and --mode says to leave it."""


@dataclass(frozen=True)
class Run(Generic[S]):
    settings: S
    folder: str
    generation: int
    # Hashes all that shapes the records, the sources aside. Runs that share it can finish each other's work.
    fingerprint: str
    appending: bool
    launch: str = ""  # unique to one launch of a pipeline, and shared by the runner's retries of its steps
    base: str | None = None  # the launch that made the standing dataset; None where there was none
    began_empty: bool = False  # so that no earlier attempt has left work
    writers: Writers = field(default_factory=Writers, compare=False, repr=False)

    @staticmethod
    def of(pipeline: beam.Pipeline, settings: S) -> "Run[S]":
        """The run that this pipeline makes with these settings. The first call checks and claims the output."""
        runs, output = _runs.setdefault(pipeline, {}), storage.absolute(settings.output)
        if output not in runs:
            storage.configure(storage_options(pipeline.options))
            launch = next((run.launch for run in runs.values()), uuid.uuid4().hex[:20])
            runs[output] = _start(settings, output, launch)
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
        return self.name(digest(self.fingerprint, *identity))

    def name(self, unique: str) -> str:
        """For a file. The generation tells a sweep whether the file's run can still commit."""
        return f"{self.generation}_{unique}"

    def path(self, *names: str) -> str:
        """Raises UsageError for a path that leads out of the folder."""
        path = storage.join(self.folder, *names)
        if not all(map(stays_inside, names)) or not (
            storage.is_remote(path) or _lies_in(self.folder, os.path.dirname(path), self.launch)
        ):
            raise UsageError(
                f"{os.path.dirname(path)} leads out of {self.folder} through a link, and a job changes nothing outside "
                "its --output. Replace the link with the folder itself, or use another --output."
            )
        return path

    def work_path(self, *names: str) -> str:
        return self.path(WORK_FOLDER, self.fingerprint, *names)

    def launch_path(self, *names: str) -> str:
        """For work that holds only for this launch's inputs, unlike a unit's."""
        return self.work_path("launches", self.launch, *names)

    def builds_on(self, standing: Manifest | None) -> bool:
        """Whether the folder's dataset is still the one that this run found."""
        found = (standing.generation + 1, standing.launch) if standing else (0, None)
        return found == (self.generation, self.base)

    def overtaken(self) -> UsageError:
        return UsageError(
            f"Another job finished a dataset in {self.folder} while this one ran, so this one's records were not "
            "added. Run it again with --mode=append, or give each job its own --output."
        )

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Turns a second job away at once, on a disk. Elsewhere the commit does so, after that job's work."""
        with ExitStack() as held:
            try:
                if not storage.is_remote(self.folder):
                    # Unlike flock's, this lock does not pass to forked workers, which may outlive a killed launcher.
                    held.enter_context(locked(self.path(JOB_LOCK), lambda file: fcntl.lockf(file, _AT_ONCE)))
            except BlockingIOError:
                raise UsageError(
                    f"Another job is writing to {self.folder}. Wait for it and use --mode=append, or give each job "
                    "its own --output."
                ) from None
            yield

    def branches(self) -> list["Branch"]:
        """For workers: the writers that follow this run's reader. In repack, which has none, the run itself."""
        return [Branch(replace(self, **run), steps) for run, steps in self.writers.listed()] or [Branch(self, ())]

    def add_branch(self, branch: "Branch") -> None:
        run = {name: getattr(branch.run, name) for name in ("folder", "generation", "fingerprint", "began_empty")}
        self.writers.add((run, branch.steps))

    def note(self, topic: str, facts: Mapping[str, Any]) -> None:
        """Leaves facts for dataset.json. The sentences under `notes` also reach the summary and the report."""
        with storage.writing_behind():  # the step waits for it at the end of its bundle
            for run, _ in self.branches():
                storage.write_bytes(run.launch_path("facts", f"{topic}.json"), json.dumps(facts).encode())

    def noted(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"notes": []}
        paths = sorted(file.path for file in storage.walk(self.launch_path("facts")) if file.path.endswith(".json"))
        for topic in map(json.loads, storage.read_each(paths)):
            facts |= topic | {"notes": facts["notes"] + topic.get("notes", [])}
        return facts

    def note_link(self, link: Link) -> None:
        """Leaves the dataset's link for the commit."""
        with storage.writing_behind():
            for run, _ in self.branches():
                link.write(run.launch_path("link.json"))

    def noted_link(self) -> Link | None:
        try:
            return Link.read(self.launch_path("link.json"))
        except FileNotFoundError:
            return None


class Branch(NamedTuple):
    """A writer's run, and the steps that lead to it."""

    run: Run
    steps: tuple[str, ...]

    def unit_name(self, unit: str) -> str:
        """The name of a reader's unit in this writer's dataset."""
        return self.run.unit_name(self.steps, unit)


def digest(*values: Any) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=10).hexdigest()


@functools.lru_cache(maxsize=256)
def _lies_in(folder: str, inner: str, _launch: str) -> bool:
    """Only folders matter: where the file itself is a link, writing and deleting act on the link."""
    return Path(os.path.realpath(inner)).is_relative_to(os.path.realpath(folder))


def _start(settings: S, output: str, launch: str) -> Run[S]:
    standing, *found = storage.together(
        output, lambda: Manifest.read(output), lambda: storage.stat(output), lambda: any(storage.walk_within(output))
    )
    if standing is None:
        if any(found):
            _check_is_ours(output)
    elif settings.mode not in ("overwrite", "append") and not settings.plan_only:
        raise DatasetExistsError(
            f"{output} already holds a finished dataset. Use another --output, or --mode=overwrite, append or ignore."
        )
    generation = standing.generation + 1 if standing else 0
    # Unnamed custom steps may have changed since the last attempt, so their work is never reused.
    recipe = settings.recipe_version or uuid.uuid4().hex
    base = standing.launch if standing else None
    fingerprint = f"{generation}_{digest(settings.values('records', 'remedy'), _code_version(), recipe)}"
    folder = tempfile.mkdtemp(prefix="microtome-plan-") if settings.plan_only else output
    appending = standing is not None and settings.mode == "append"
    run = Run(settings, folder, generation, fingerprint, appending, launch, base, began_empty=not any(found))
    try:
        storage.write_bytes(run.path(MARKER), b"This folder holds a Microtome dataset, or part of one.\n")
    except (PermissionError, NotADirectoryError) as error:
        raise UsageError(f"Cannot write to {output}: {error.strerror}. Use another --output.") from None
    return run


def _check_is_ours(output: str) -> None:
    def is_claimed() -> bool:
        return storage.stat(storage.join(output, MARKER)) is not None

    if not is_claimed():
        # An early kill may leave a half-written marker, and another job may claim the folder while we look.
        refuse_foreign_files(output, lambda name: name.startswith(MARKER) or is_claimed())


@functools.cache
def _code_version() -> str:
    sources = hashlib.blake2b()
    root = Path(imaging_io.__file__).parent.parent
    for path in sorted(path for package in PACKAGES for path in (root / package).rglob("*.py")):
        sources.update(path.read_bytes())
    return sources.hexdigest()
