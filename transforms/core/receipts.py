"""A unit's receipt: written after its shards, so that it proves them whole, and read to resume and to finish."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from imaging_io import guard, storage
from imaging_io.dataset.manifest import Feature, Shard
from imaging_io.dataset.shards import SHARD_FORMATS
from transforms.core.batch import Outcome, Stamp
from transforms.core.run import Run


@dataclass(frozen=True)
class Receipt:
    outcomes: Sequence[Outcome]
    records: Mapping[str, int]  # by source
    split: str
    shards: Sequence[Shard]
    features: Mapping[str, Feature]
    index: pa.Table

    def write(self, run: Run, unit: str) -> None:
        header = {
            "outcomes": [vars(outcome) for outcome in self.outcomes],
            "records": self.records,
            "split": self.split,
            "shards": [vars(shard) for shard in self.shards],
            "features": {name: feature.to_json() for name, feature in self.features.items()},
        }
        table = self.index.replace_schema_metadata({"receipt": json.dumps(header, default=lambda value: value.item())})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        storage.write_bytes(_path(run, unit), sink.getvalue().to_pybytes())

    @classmethod
    def read_each(cls, run: Run, units: Iterable[str]) -> Iterator["Receipt"]:
        """One for each distinct unit."""
        return map(cls.parse, storage.read_each([_path(run, unit) for unit in dict.fromkeys(units)]))

    @classmethod
    def parse(cls, data: bytes) -> "Receipt":
        table = pa.ipc.open_stream(data).read_all()
        header: dict[str, Any] = json.loads(table.schema.metadata[b"receipt"])
        return cls(
            [Outcome(**outcome | {"stamp": Stamp.from_json(outcome["stamp"])}) for outcome in header["outcomes"]],
            header["records"],
            header["split"],
            [Shard(**shard) for shard in header["shards"]],
            {name: Feature.from_json(feature) for name, feature in header["features"].items()},
            table.replace_schema_metadata(None),
        )


def shard_path(split: str, unit: str, number: int, format_name: str) -> str:
    """Repeats the split in the name, so that a user's copy in another folder never passes for one of ours."""
    return f"{split}/{split}-{unit}-{number}{SHARD_FORMATS[format_name].suffix}"


def receipt_folder(run: Run) -> str:
    return run.work_path("receipts")


def is_written(reader: Run, unit: str) -> bool:
    """Whether an earlier attempt wrote the unit to each of the reader's datasets, and what it wrote has survived."""
    return all(_has_receipt(branch.run, branch.unit_name(unit)) for branch in reader.branches())


@functools.lru_cache(maxsize=8)
def _began_without_receipts(folder: str, _launch: str) -> bool:
    return not any(storage.walk(folder))


def _has_receipt(run: Run, unit: str) -> bool:
    if guard.is_first_attempt() and (run.began_empty or _began_without_receipts(receipt_folder(run), run.launch)):
        return False  # without asking, which a bucket would make each unit wait for
    if (data := storage.read_if_present(_path(run, unit))) is None:
        return False
    try:
        receipt = Receipt.parse(data)
    except pa.ArrowInvalid:  # cut by a power failure
        return False
    # A failure may have had a cause outside the file, such as its permissions, so it is tried again.
    return all(outcome.status != "failed" for outcome in receipt.outcomes) and all(
        (found := storage.stat(run.path(shard.path))) and found.size == shard.bytes for shard in receipt.shards
    )


def _path(run: Run, unit: str) -> str:
    return storage.join(receipt_folder(run), unit)
