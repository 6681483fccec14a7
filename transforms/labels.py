"""The label table as a side input."""

import pickle
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.labels import LabelSpec, LabelTable, resolve_names
from transforms.label_settings import LabelSettings
from transforms.step import storage_options

# A side input may be fetched anew for every bundle, so a table from a larger file is read by each process instead.
_CARRIED_BYTES = 2**20

_lock = threading.Lock()
_held: dict["Labels", LabelTable] = {}


@dataclass(frozen=True)
class Labels:
    """The one element of ReadLabels."""

    spec: LabelSpec | None = None
    version: storage.FileInfo | None = None
    carried: bytes | None = field(default=None, repr=False)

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
        table = LabelTable.read(spec)
        if storage.stat(spec.path) != self.version:
            raise UsageError(f"{spec.path} changed while the job ran. Run the same command again.")
        return table


def label_spec(settings: LabelSettings) -> LabelSpec | None:
    if not settings.labels_csv:
        return None
    return LabelSpec(
        storage.absolute(settings.labels_csv),
        settings.label_key,
        settings.stored_columns(),
        settings.text_columns,
        settings.na_values,
        getattr(settings, "group_by", None),
        getattr(settings, "stratify", None),
    )


def read_labels(spec: LabelSpec | None) -> Labels:
    if spec is None:
        return Labels()
    version = storage.stat(spec.path)
    if version and version.size > _CARRIED_BYTES:
        resolve_names(spec)  # the header, at least, is checked at once
        return Labels(spec, version)
    return Labels(spec, version, pickle.dumps(LabelTable.read(spec)))


class ReadLabels(beam.PTransform):
    """Gives one Labels, with or without --labels_csv, for a reader to take as a side input."""

    def __init__(self, settings: LabelSettings) -> None:
        super().__init__()
        self._spec = label_spec(settings)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[Labels]:
        spec = begin | beam.Create([self._spec], reshuffle=False)
        return spec | "Read" >> beam.Map(_read_on_worker, storage_options(begin.pipeline.options))


def _read_on_worker(spec: LabelSpec | None, options: Mapping[str, Any]) -> Labels:
    storage.configure(options)  # this may be the first step that a cluster's worker runs
    return read_labels(spec)
