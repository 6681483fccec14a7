"""dataset.json: what a finished dataset holds. Writing it is a run's only commit."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from imaging_io import storage
from imaging_io.errors import UsageError

FORMAT_VERSION = 2
MANIFEST_NAME = "dataset.json"
WORK_FOLDER = "_work"
MARKER = f"{WORK_FOLDER}/microtome"  # claims a folder for a dataset, from the start of its first run

# How an array is resampled and stored. Labels are never interpolated, and a vector is not resampled at all.
Role = Literal["intensities", "labels", "vector"]


@dataclass(frozen=True)
class Feature:
    """One field of a record.

    `type` is int64, float or bytes (UTF-8 text); for `image` it is the NumPy dtype. `shape` is () for a single
    value, and has None where a length varies. An image's shape is ([depth,] height, width, channels) in any layout.
    """

    type: str
    shape: tuple[int | None, ...] = ()
    encoding: str | None = None
    layout: str | None = None
    classes: tuple[str | int, ...] | None = None
    label: bool = False

    def merged(self, other: "Feature", name: str) -> "Feature":
        """The feature that describes records of both kinds. Classes keep their order, so that their numbers hold."""
        if (self.type, len(self.shape)) != (other.type, len(other.shape)):
            raise UsageError(
                f"The feature {name!r} is {self.type} of shape {self.shape} in some records and {other.type} of "
                f"shape {other.shape} in others. Give it one type throughout."
            )
        shape = tuple(mine if mine == theirs else None for mine, theirs in zip(self.shape, other.shape, strict=True))
        known = self.classes is not None and other.classes is not None
        classes = tuple(dict.fromkeys((*(self.classes or ()), *(other.classes or ())))) if known else None
        return replace(self, shape=shape, classes=classes)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, False)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**values)


def merge_features(*groups: Mapping[str, Feature]) -> dict[str, Feature]:
    merged: dict[str, Feature] = {}
    for features in groups:
        for name, feature in features.items():
            known = merged.setdefault(name, feature)
            if known != feature:
                merged[name] = known.merged(feature, name)
    return merged


@dataclass(frozen=True)
class Shard:
    path: str  # relative to the dataset's folder
    records: int
    bytes: int
    checksum: str  # "crc32c:" and 8 hex digits, over the whole file


@dataclass(frozen=True)
class Manifest:
    kind: str  # slides or dicom
    format: str
    settings: Mapping[str, Any]
    features: Mapping[str, Feature]
    splits: Mapping[str, tuple[Shard, ...]]
    sources: Mapping[str, int]  # count by status
    too_many_failed: bool
    # Parquet files with a row per record: its features but `image`, then INDEX_COLUMNS.
    index: tuple[str, ...]
    # The rows of sources.csv as JSON lines (see imaging_io.dataset.ledger), under a name that the commit covers.
    ledger: str
    # Counts the commits in this folder, so that a new run never reuses a name that the standing dataset lists.
    generation: int = 0
    # What the run found out, such as `grouped_by` or the mean that was subtracted.
    facts: Mapping[str, Any] = field(default_factory=dict)
    # Names the launch that made this commit, so that a retry of its last step knows its own work.
    launch: str = ""
    steps: Sequence[str] = ()  # the reader, and each transform after it
    # What else made the pixels: `version`, a digest of `own_code`, and the checksum of any file that shaped them.
    pixels: Mapping[str, Any] = field(default_factory=lambda: {"version": 1})
    # The private file that links patients to groups. Empty if there is none; None in format 1, whose groups are keys.
    link: str | None = None

    def records(self, split: str | None = None) -> int:
        return sum(shard.records for name, shards in self.splits.items() if split in (None, name) for shard in shards)

    def files(self) -> set[str]:
        """All that a reader needs besides dataset.json, relative to the folder."""
        return {self.ledger, *self.index, *(shard.path for shards in self.splits.values() for shard in shards)}

    def to_bytes(self) -> bytes:
        stored = {"format_version": FORMAT_VERSION, **vars(self)}
        stored["features"] = {name: feature.to_json() for name, feature in self.features.items()}
        stored["splits"] = {
            name: {"records": self.records(name), "shards": [vars(shard) for shard in shards]}
            for name, shards in self.splits.items()
        }
        return json.dumps(stored, indent=1).encode()

    def write(self, folder: str) -> None:
        storage.write_bytes(storage.join(folder, MANIFEST_NAME), self.to_bytes())

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """The folder's manifest, or None where no run has finished."""
        path = storage.join(folder, MANIFEST_NAME)
        return cls.parse(storage.read_bytes(path), path) if storage.stat(path) else None

    @classmethod
    def parse(cls, data: bytes, path: str) -> Self:
        try:
            stored = json.loads(data)
            if (version := stored.pop("format_version")) <= FORMAT_VERSION:
                stored["features"] = {name: Feature.from_json(value) for name, value in stored["features"].items()}
                stored["splits"] = {
                    name: tuple(Shard(**shard) for shard in split["shards"]) for name, split in stored["splits"].items()
                }
                manifest = cls(**{**stored, "index": tuple(stored["index"])})
                names = (*manifest.files(), *manifest.splits, *manifest.facts.get("runs", ()), manifest.link or "-")
                if outside := [name for name in names if not stays_inside(name)]:
                    raise ValueError(f"{outside[0]} lies outside the dataset's folder")
                return manifest
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} is damaged or was not written by Microtome ({error!r}). Restore it, or use another folder."
            ) from error
        raise UsageError(
            f"{path} has format_version {version}, but this release reads up to {FORMAT_VERSION}. Upgrade Microtome."
        )


def stays_inside(name: str) -> bool:
    """Whether a name, joined to a folder, is below that folder."""
    return {"", ".."}.isdisjoint(name.split("/"))


def finished_manifest(folder: str) -> Manifest:
    if manifest := Manifest.read(folder):
        return manifest
    if next(storage.walk(storage.join(folder, WORK_FOLDER)), None):
        raise UsageError(f"{folder} is unfinished: it has no {MANIFEST_NAME}. Run its command again to resume it.")
    raise UsageError(
        f"{folder} is not a dataset: it has no {MANIFEST_NAME}. Name the folder that was a job's --output."
    )


# Where a record comes from and where it lies: `position` counts the records of its shard from 0, and `offset`,
# `length` and `crc32c` are those of its encoded image in the shard's file.
INDEX_COLUMNS = {
    "split": Feature("bytes"),
    "source": Feature("bytes"),
    "shard": Feature("bytes"),
    "position": Feature("int64"),
    "offset": Feature("int64"),
    "length": Feature("int64"),
    "crc32c": Feature("int64"),
}
