"""The label table as a side input."""

import pickle
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import apache_beam as beam

from imaging_io import storage
from imaging_io.dataset.manifest import Manifest
from imaging_io.errors import UsageError
from imaging_io.storage.probes import crc32c
from imaging_io.tables.files import is_workbook
from imaging_io.tables.labels import LabelTable
from imaging_io.tables.merge import read_table
from imaging_io.tables.spec import LabelSpec, resolve_names
from transforms.cohort.settings import CohortSettings, stratify_columns
from transforms.core.step import Step, storage_options

# A side input may be fetched anew for every bundle, so a table from a larger file is read by each process instead.
_CARRIED_BYTES = 2**20

_lock = threading.Lock()
_held: dict["Labels", LabelTable] = {}


@dataclass(frozen=True)
class Labels:
    """The one element that ReadLabels gives: a small table itself, or how to read a large one."""

    spec: LabelSpec | None = None
    version: tuple[storage.FileInfo | None, ...] = ()
    carried: bytes | None = field(default=None, repr=False, compare=False)
    crc: int = 0  # stands for those megabytes when a process looks the table up, as it does for each series

    def table(self) -> LabelTable | None:
        """Built once in each process. None for a job with no table."""
        if self.spec is None:
            return None
        with _lock:
            if self not in _held:
                _held.clear()
                _held[self] = pickle.loads(self.carried) if self.carried else self._read(self.spec)
            return _held[self]

    def _read(self, spec: LabelSpec) -> LabelTable:
        table = read_table(spec)
        if tuple(map(storage.stat, spec.paths)) != self.version:
            raise UsageError(f"{spec.path} changed while the job ran. Run the same command again.")
        return table


def label_spec(settings: CohortSettings) -> LabelSpec | None:
    if not settings.labels_csv:
        return None
    wanted = [*(rule.column for rule in settings.keep_rules()), *filter(None, [settings.balance])]
    withheld = []
    if settings.mode == "append" and (standing := Manifest.read(settings.output)):
        wanted += [name for name, feature in standing.features.items() if feature.label]
        withheld += standing.facts.get("withheld_columns", [])
    return LabelSpec(
        tuple(map(storage.absolute, settings.labels_csv)),
        settings.label_key,
        settings.stored_columns(),
        settings.text_columns,
        settings.na_values,
        settings.group_by,
        tuple(column.name for column in stratify_columns(settings.stratify)),
        tuple(wanted),
        tuple(withheld),
        settings.labels_sheet,
        settings.labels_encoding,
        zero=settings.unlabelled == "zero",
        box_columns=settings.box_columns,
        moves_pixels=settings.moves_pixels(),
    )


def read_labels(spec: LabelSpec | None) -> Labels:
    if spec is None:
        return Labels()
    version = tuple(map(storage.stat, spec.paths))
    if sum(file.size for file in version if file) > _CARRIED_BYTES:
        if not any(map(is_workbook, spec.paths)):  # a workbook's header costs as much as all its rows
            resolve_names(spec)  # the header, at least, is checked at once
        return Labels(spec, version)
    carried = pickle.dumps(read_table(spec))
    is_small = len(carried) < 8 * _CARRIED_BYTES  # Parquet packs rows tightly
    return Labels(spec, version, carried if is_small else None, crc32c(carried))


class ReadLabels(beam.PTransform):
    """Gives one Labels, with or without --labels_csv, for a reader to take as a side input."""

    def __init__(self, settings: CohortSettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[Labels]:
        storage.configure(storage_options(begin.pipeline.options))
        # Nothing is written yet, not even a refusal: the output is claimed only once the inputs have been checked.
        return begin | beam.Impulse() | "Read" >> Step(None, _read, label_spec(self._settings))


def _read(_: bytes, spec: LabelSpec | None) -> Iterator[Labels]:
    yield read_labels(spec)
