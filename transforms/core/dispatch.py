"""From planned units to decoded batches: totals, the check of the disk, the reshuffle and resume."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from imaging_io import storage
from imaging_io.dataset.manifest import EMBEDDING, IMAGE
from imaging_io.errors import UsageError
from transforms.core.batch import Batch, Unit
from transforms.core.chain import ChainStart, Reading
from transforms.core.decoder import Decoder
from transforms.core.job_settings import DatasetSettings
from transforms.core.receipts import is_written, receipt_folder
from transforms.core.run import Run
from transforms.core.split_names import UNLABELLED
from transforms.core.step import Step

PROBLEMS_SHOWN = 20
_PLAN_NAME = "plan.json"
UNSURE_SPLITS = "unsure_splits"  # a note to the commit: the splits that only unplanned sources can fill
# Encoded bytes for each byte of pixels, as measured on H&E. Only for estimates.
_ENCODED_SHARE = {"jpeg": 0.25, "png": 0.7, "raw": 1.0, "vector": 1.0}
# Guesses at a record without an image: its features, and a vector of 1,024 numbers.
_FEATURE_BYTES, _EMBEDDING_BYTES = 300, 4096


@dataclass
class Totals:
    """The totals of planning, left in the work folder for the progress bar and for --plan_only."""

    units: int = 0
    records: int = 0
    bytes: float = 0
    sources: dict[str, float] = field(default_factory=dict)  # by status
    splits: dict[str, int] = field(default_factory=dict)  # expected records
    problems: list[list[str]] = field(default_factory=list)  # status, source and detail of the first few
    # By split, the sources that are planned where they are decoded. Their records are not counted here.
    unplanned: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.units + other.units,
            self.records + other.records,
            self.bytes + other.bytes,
            _added(self.sources, other.sources),
            _added(self.splits, other.splits),
            worst_problems(self.problems + other.problems),
            _added(self.unplanned, other.unplanned),
        )

    def write(self, run: Run) -> None:
        storage.write_bytes(run.work_path(_PLAN_NAME), json.dumps({run.launch: vars(self)}).encode())

    @classmethod
    def read(cls, run: Run) -> "Totals | None":
        """None until this launch has planned. The file may be an earlier attempt's."""
        stored = json.loads(storage.read_if_present(run.work_path(_PLAN_NAME)) or "{}")
        return cls(**stored[run.launch]) if run.launch in stored else None


class DispatchUnits(beam.PTransform):
    """Spreads units over the workers, once all are planned and a local disk is known to have room for them.

    With --plan_only no unit passes.
    """

    def __init__(self, settings: DatasetSettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, units: beam.PCollection[Unit]) -> beam.PCollection[Unit]:
        run = Run.of(units.pipeline, self._settings)
        totals = units | "Measure" >> beam.ParDo(_Measure(self._settings)).with_output_types(Any)
        go_ahead = totals | "Check" >> run.gather(_check_plan)
        return units | beam.Reshuffle() | "Gate" >> run.step(_gate, beam.pvalue.AsSingleton(go_ahead), yields=Unit)


class DecodeUnits(ChainStart):
    """Fills each unit's batch by `decode(batch, work)`. A SourceError from it stops all of that unit's sources.

    A unit that an earlier attempt finished is not decoded again.
    """

    def __init__(
        self,
        settings: DatasetSettings,
        decode: Callable[[Batch, Any], Batch],
        reading: Reading | None = None,
        is_done: Callable[[Run, str], bool] = is_written,
    ) -> None:
        super().__init__(settings, reading)
        self.decode, self._is_done = decode, is_done

    def expand(self, units: beam.PCollection[Unit]) -> beam.PCollection[Batch]:
        run = Run.of(units.pipeline, self.settings)
        decoder = Decoder(run, self.decode, self._is_done, self.reading.remote_reads if self.reading else None)
        return units | "Decode" >> Step(run.folder, decoder, yields=Batch)


def worst_problems(problems: list[list[str]]) -> list[list[str]]:
    return sorted(problems, key=lambda problem: (problem[0] != "failed", problem))[:PROBLEMS_SHOWN]


def _added(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one.get(name, 0) + other.get(name, 0) for name in sorted({*one, *other})}


class _Measure(beam.DoFn):
    """Gives each bundle's totals."""

    def __init__(self, settings: DatasetSettings) -> None:
        self._settings = settings

    def start_bundle(self) -> None:
        self._total = Totals()

    def process(self, unit: Unit) -> None:
        for one in (unit, *unit.followers):
            self._total += _plan_of(one, self._settings)

    def finish_bundle(self) -> Iterator[Any]:
        yield GlobalWindows.windowed_value(self._total)


def _guessed_bytes(unit: Unit, settings: DatasetSettings) -> float:
    if settings.stores(IMAGE):
        return unit.pixel_bytes * _ENCODED_SHARE[settings.encoding]
    return unit.records * (_FEATURE_BYTES + _EMBEDDING_BYTES * settings.stores(EMBEDDING))


def _plan_of(unit: Unit, settings: DatasetSettings) -> Totals:
    sources: dict[str, float] = {}
    for outcome in unit.batch.outcomes:
        sources[outcome.status] = sources.get(outcome.status, 0) + 1 / outcome.units
    problems = [[o.status, o.source, o.detail] for o in unit.batch.outcomes if o.status in ("failed", "empty")]
    size = unit.encoded_bytes or _guessed_bytes(unit, settings)
    splits = {unit.batch.split: unit.records} if unit.batch.split else {}
    has_work = unit.work is not None
    unplanned = {unit.batch.split: 1} if has_work and not unit.batch.unit else {}
    return Totals(int(has_work and not unplanned), unit.records, size, sources, splits, problems, unplanned)


def _check_plan(run: Run, totals: Iterable[Totals]) -> Iterator[bool]:
    plan = sum(totals, Totals())
    plan.write(run)
    if (plan.units or plan.unplanned) and not run.settings.plan_only:
        _check_splits(run, plan)
        _check_disk(run, plan)
    yield not run.settings.plan_only


def _gate(_: Run, unit: Unit, go_ahead: bool) -> Iterator[Unit]:
    if go_ahead:
        yield unit


def _check_splits(run: Run, plan: Totals) -> None:
    """Failed sources already raise the alarm and can be appended later, but empty ones would leave a gap unnoticed."""
    if run.appending or getattr(run.settings, "limit", None) or plan.sources.get("failed"):
        return
    without_records = [split for split, records in plan.splits.items() if not records and split != UNLABELLED]
    for split in without_records:
        if split not in plan.unplanned:
            example = f", such as {plan.problems[0][1]}" if plan.problems else ""
            raise UsageError(
                f"The split {split} would have no records: its sources are all empty or skipped{example}. "
                "Leave those out with --exclude, or change --splits or --seed."
            )
    if without_records:
        run.note("plan", {UNSURE_SPLITS: without_records})


def _check_disk(run: Run, plan: Totals) -> None:
    if storage.is_remote(run.folder) or not plan.units:
        return
    written = sum(1 for _ in storage.find(receipt_folder(run)))
    needed, free = plan.bytes * (1 - written / plan.units), shutil.disk_usage(run.folder).free
    # Only the size of raw images is known. Of a guess, refuse only what cannot fit at half of it.
    is_known = run.settings.stores(IMAGE) and run.settings.encoding not in ("jpeg", "png")
    if needed * (1 if is_known else 0.5) > free:
        raise UsageError(
            f"The dataset needs about {needed / 1e6:,.0f} MB, but the disk of {run.folder} has {free / 1e6:,.0f} MB "
            "free. Free some space, or use another --output."
        )
