"""The steps between a reader and a writer. Each declares itself, so a wrong chain is refused before any work."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

import apache_beam as beam

from imaging_io.errors import SourceError, UsageError
from imaging_io.guard import within_memory
from imaging_io.storage import Piece
from transforms.core.batch import Batch
from transforms.core.job_settings import DatasetSettings
from transforms.core.run import Run
from transforms.core.settings import Settings

S = TypeVar("S", bound=Settings)
Pixels = Literal["stored values", "Hounsfield units", "windowed values", "RGB", "normalised RGB"]

# The branches of one pipeline may differ in these, and in what their own steps apply.
_WRITER_SETTINGS = ("format", "encoding", "layout", "store", "shard_mb", "recipe_version")


@dataclass(frozen=True)
class Reading:
    """What a reader gives, and the steps that are made to follow it."""

    name: str
    gives: Pixels
    steps: tuple[type["PixelStep"], ...]
    remote_reads: Callable[[Any], Iterable[Piece]] | None = None  # what a unit's work will ask of an object store


class ChainStart(beam.PTransform):
    """The transform in which a reader's batches get their pixels."""

    def __init__(self, settings: DatasetSettings, reading: Reading | None) -> None:
        super().__init__()
        self.settings, self.reading = settings, reading

    def check_finished(self, chain: "Chain") -> None:
        """Raises UsageError where the batches are not all that a writer must get."""


class OwnStep(beam.PTransform):
    """A transform of ours that runs the user's code."""

    def code(self) -> Any:
        """All that decides what it does."""
        raise NotImplementedError


class PixelStep(beam.PTransform, Generic[S]):
    """Changes the pixels of each batch by `change(batch, settings)`."""

    needs: ClassVar[tuple[Pixels, ...]]
    gives: ClassVar[Pixels | None] = None  # None for what it got
    applies: ClassVar[tuple[str, ...]]  # names of settings
    own_code: Any = None  # what the user's own part in it is made of, where it has one

    def __init__(self, settings: S) -> None:
        super().__init__()
        self.settings = settings

    @staticmethod
    def change(batch: Batch, settings: S) -> Batch:
        raise NotImplementedError

    @classmethod
    def asked_for(cls, settings: S) -> list[str]:
        """The settings that a chain without this step would leave unapplied against the user's word."""
        declared = settings.declared()
        return [name for name in cls.applies if getattr(settings, name) != declared[name].default]

    def recipe(self) -> dict[str, Any]:
        """For dataset.json, once the step is in the graph: what shapes its result, though no setting shows it."""
        return {}

    def check(self, chain: "Chain") -> None:
        """Raises UsageError where this step cannot follow that chain."""
        chain.check_next(type(self))

    def expand(self, batches: beam.PCollection[Batch]) -> beam.PCollection[Batch]:
        if chain := Chain.before(batches):
            self.check(chain)
        return self.changed(batches, self.settings)

    def changed(self, batches: beam.PCollection[Batch], settings: S, label: str = "Change") -> beam.PCollection[Batch]:
        return batches | label >> beam.Map(_change, type(self).change, settings).with_output_types(Batch)


def _change(batch: Batch, change: Callable[[Batch, S], Batch], settings: S) -> Batch:
    try:
        with within_memory():
            return change(batch, settings) if batch.samples != () else batch  # asking for their number would make them
    except SourceError as error:
        return batch.stopped(error)


@dataclass(frozen=True)
class Chain:
    """A reader, and the transforms that some batches have passed since."""

    run: Run  # the reader's
    start: ChainStart
    reading: Reading
    transforms: Sequence[beam.PTransform]

    @classmethod
    def before(cls, batches: beam.PCollection[Batch]) -> "Chain | None":
        """None for batches that no reader made, such as repack's."""
        pipeline, transforms = batches.pipeline, list[beam.PTransform]()
        while isinstance(batches, beam.PCollection):
            applied = _maker(batches)
            if isinstance(start := applied.transform, ChainStart):
                run = Run.of(pipeline, start.settings)
                return cls(run, start, start.reading, transforms[::-1]) if start.reading else None
            transforms.append(applied.transform)
            batches = next(iter(applied.inputs), None)
        return None

    @property
    def steps(self) -> list[PixelStep]:
        return [transform for transform in self.transforms if isinstance(transform, PixelStep)]

    @property
    def pixels(self) -> Pixels:
        return functools.reduce(lambda pixels, step: step.gives or pixels, self.steps, self.reading.gives)

    def names(self) -> list[str]:
        """For dataset.json. A step of the user's own has its function's name in brackets."""
        names = (type(one).__name__ if isinstance(one, PixelStep) else one.label for one in self.transforms)
        return [self.reading.name, *(re.sub("<lambda[^>]*>", "lambda", name) for name in names)]

    def own_code(self) -> list[Any]:
        """What decides the doings of each step that the user wrote."""
        return [
            one.code() if isinstance(one, OwnStep) else [getattr(one, name, None) for name in ("fn", "args", "kwargs")]
            for one in self.transforms
            if not isinstance(one, PixelStep)
        ] + [step.own_code for step in self.steps if step.own_code]

    def may_reuse_arrays(self) -> bool:
        """Whether a plain Beam step of the user's is among them, which may fill one buffer for batch after batch."""
        return not all(isinstance(one, PixelStep | OwnStep) for one in self.transforms)

    def check_next(self, step: type[PixelStep]) -> None:
        name = step.__name__
        if not issubclass(step, self.reading.steps):
            raise self._refusal(f"{name} cannot follow {self.reading.name}. Take it out")
        if any(isinstance(earlier, step) for earlier in self.steps):
            raise self._refusal(f"{name} would be applied twice. Take one out")
        if self.pixels not in step.needs:
            giver = next(other.__name__ for other in self.reading.steps if other.gives in step.needs)
            raise self._refusal(f"{name} needs {step.needs[0]}, but would get {self.pixels}. Put {giver} before it")

    def settings_applied(self, settings: Settings) -> dict[str, Any]:
        """A writer's settings, less those that no step applies. Refuses ones that would not describe its records."""
        if self.pixels == "stored values":
            raise self._refusal(f"a writer would get stored values. Put {self.reading.steps[0].__name__} before it")
        self.start.check_finished(self)
        values = settings.values()
        appliers = dict.fromkeys(settings.values("records", "remedy"), (self.reading.name, self.run.settings))
        for kind in self.reading.steps:
            if step := next((step for step in self.steps if isinstance(step, kind)), None):
                appliers |= dict.fromkeys(kind.applies, (kind.__name__, step.settings))
                continue
            if asked := kind.asked_for(settings):
                flag = f"--{asked[0]}={_spelled(values[asked[0]])}"
                raise self._refusal(f"no step applies {flag}. Add {kind.__name__}, or leave that setting out")
            for name in kind.applies:
                del values[name], appliers[name]
        for name, (applier, own) in appliers.items():
            if name not in _WRITER_SETTINGS:
                self.check_same(name, (applier, own), ("the writer", settings))
        return values

    def check_same(self, name: str, *holders: tuple[str, Settings]) -> None:
        """Refuses a setting in which two transforms differ."""
        (one, first), (other, second) = ((holder, settings.values().get(name)) for holder, settings in holders)
        if first != second:
            raise self._refusal(
                f"{one} has --{name}={_spelled(first)}, but {other} has {_spelled(second)}. Give both the same settings"
            )

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"After {' | '.join(self.names())}, {cause}.")


def step_kinds(names: Sequence[str]) -> tuple[str, ...]:
    """Steps' names less those of their functions, which change no pixel."""
    return tuple(name.partition("(")[0] for name in names)


def _maker(batches: beam.PCollection) -> Any:
    """The applied transform that gave these batches: a whole one of ours, else the user's innermost."""
    ours = (one for one in _enclosing(batches.producer) if isinstance(one.transform, ChainStart | PixelStep | OwnStep))
    return next((one for one in reversed([*ours]) if batches in one.outputs.values()), batches.producer)


def _enclosing(applied: Any) -> Iterator[Any]:
    while applied:
        yield applied
        applied = applied.parent


def _spelled(value: Any) -> str:
    return ",".join(map(str, value)) or "none" if isinstance(value, list) else str(value)
