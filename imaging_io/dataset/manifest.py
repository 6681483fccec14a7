"""dataset.json: what a finished dataset holds. Writing it is a run's only commit."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from imaging_io import storage
from imaging_io.errors import UsageError

FORMAT_VERSION = 2
MANIFEST_NAME = "dataset.json"
WORK_FOLDER = "_work"
MARKER = f"{WORK_FOLDER}/microtome"  # claims a folder for a dataset, from the start of its first run

IMAGE, EMBEDDING, MASK = "image", "embedding", "mask"
BOXES, BOX_CLASSES = "boxes", "box_classes"  # lists: x0, y0, x1, y1 of each box in turn, and each one's class
REGION, REGION_OVERLAP = "region", "region_overlap"  # what annotations say of a record
NO_REGION = "none"  # the region of a record on which nothing was drawn
PIXEL_HASH = "pixel_hash"  # the feature that stands in for an image which is not stored

# How an array is resampled and stored. Labels are never interpolated, and a vector is not resampled at all.
Role = Literal["intensities", "labels", "vector"]


@dataclass(frozen=True)
class Feature:
    """One field of a record.

    A feature with a `role` is an array: it lies in the shards alone, and its `type` is a NumPy dtype. Any other is in
    the index too, and is int64, float or bytes (UTF-8 text). `shape` is () for a single value, and has None where a
    length varies. An array of intensities or labels has the shape ([depth,] height, width, channels) in any layout.
    """

    type: str
    shape: tuple[int | None, ...] = ()
    encoding: str | None = None
    layout: str | None = None
    classes: tuple[str | int, ...] | None = None
    label: bool = False  # a column of the label table
    role: Role | None = None

    def merged(self, other: "Feature", name: str) -> "Feature":
        """The feature that describes records of both kinds. Classes keep their order, so that their numbers hold."""
        if (self.type, len(self.shape)) != (other.type, len(other.shape)):
            raise UsageError(
                f"The feature {name!r} is {self.type} of shape {self.shape} in some records and {other.type} of "
                f"shape {other.shape} in others. Give it one type throughout."
            )
        if self.role != other.role:
            raise UsageError(
                f"{name!r} has the role {self.role} in some records and {other.role} in others. Give it one throughout."
            )
        if self.role and not _same_values(self.classes, other.classes):
            raise UsageError(
                f"The array {name!r} has the classes {self.classes} in some records and {other.classes} in others. "
                "Give every record the same classes in the same order, also in an append."
            )
        shape = tuple(mine if mine == theirs else None for mine, theirs in zip(self.shape, other.shape, strict=True))
        known = self.classes is not None and other.classes is not None
        classes = tuple(dict.fromkeys((*(self.classes or ()), *(other.classes or ())))) if known else None
        if self.role:  # a value is a position, and so a name that repeats must stay
            classes = max(self.classes, other.classes, key=lambda names: len(names or ()))
        return replace(self, shape=shape, classes=classes)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, False)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**values)


Features = Mapping[str, Feature]


def _same_values(mine: Sequence[Any] | None, theirs: Sequence[Any] | None) -> bool:
    """Whether each value of two masks means one class. Either may have further classes after the other's last."""
    if mine is None or theirs is None:
        return mine is theirs
    return all(one == other for one, other in zip(mine, theirs, strict=False))


def has_boxes(features: Features) -> bool:
    """Whether `boxes` is a job's, four numbers to a box. A user's own feature of that name has no declared classes."""
    return BOXES in features and BOX_CLASSES in features and features[BOX_CLASSES].classes is not None


def array_features(features: Features) -> dict[str, Feature]:
    return {name: feature for name, feature in features.items() if feature.role}


def indexed_features(features: Features) -> dict[str, Feature]:
    """Those that are columns of the index: all but the arrays."""
    return {name: feature for name, feature in features.items() if not feature.role}


def merge_features(*groups: Features) -> dict[str, Feature]:
    """The features of several groups of records together. Those with arrays or ids must have the same arrays."""
    names = [set(arrays) for features in groups if (arrays := array_features(features)) or "id" in features]
    if (odd := next((other for other in names if other != names[0]), None)) is not None:
        raise UsageError(
            f"Some records have the arrays {sorted(names[0])} and others {sorted(odd)}. Give every record the same "
            "arrays, also in an append: an empty mask is all zeros."
        )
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
    features: Features
    splits: Mapping[str, tuple[Shard, ...]]
    sources: Mapping[str, int]  # count by status
    too_many_failed: bool
    # Parquet files with a row per record: its `indexed_features`, then `index_columns`.
    index: tuple[str, ...]
    # The rows of sources.csv as JSON lines. Each run names its own, so an unfinished run cannot change this one.
    ledger: str
    # Counts the commits in this folder, so that a new run never reuses a name that the standing dataset lists.
    generation: int = 0
    # What the run found out, such as `grouped_by` or the mean that was subtracted.
    facts: Mapping[str, Any] = field(default_factory=dict)
    # The id of the launch that wrote this file. If a runner retries the commit, it sees from this that it is done.
    launch: str = ""
    steps: Sequence[str] = ()  # the reader, and each transform after it
    # What else made the pixels: `version`, a digest of `own_code`, and the checksum of any file that shaped them.
    pixels: Mapping[str, Any] = field(default_factory=lambda: {"version": 1})
    # The private file that links patients to groups; empty if there is none. None in format 1, in which a record's
    # group is itself the hash of its patient's id.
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
        return None if (data := storage.read_if_present(path)) is None else cls.parse(data, path)

    @classmethod
    def parse(cls, data: bytes, path: str) -> Self:
        try:
            stored = json.loads(data)
            if (version := stored.pop("format_version")) <= FORMAT_VERSION:
                _migrate(stored)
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


def _migrate(stored: dict[str, Any]) -> None:
    """Format 1 has no roles, since the image was its only array."""
    if IMAGE in stored["features"]:
        stored["features"][IMAGE].setdefault("role", "intensities")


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


def location_columns(array: str) -> tuple[str, ...]:
    """The index's columns with the offset, length and checksum of an array's bytes in the shard's file."""
    prefix = "" if array == IMAGE else f"{array}_"
    return f"{prefix}offset", f"{prefix}length", f"{prefix}crc32c"


def index_columns(arrays: Iterable[str]) -> dict[str, Feature]:
    """What the index adds to the features: where a record comes from, and where it and these arrays lie."""
    texts = ("split", "source", "shard")
    numbers = ("position", *(column for array in arrays for column in location_columns(array)))
    return dict.fromkeys(texts, Feature("bytes")) | dict.fromkeys(numbers, Feature("int64"))


INDEX_COLUMNS = index_columns([IMAGE])  # reserved in every dataset


def check_array_names(arrays: Collection[str], features: Iterable[str]) -> None:
    """Refuses an array whose name, or one of whose columns in the index, is taken. Spark ignores a name's case."""
    taken = {name.lower() for name in (*features, IMAGE, PIXEL_HASH, *INDEX_COLUMNS)}
    for array in sorted(set(arrays) - {IMAGE}):
        names = {array, *location_columns(array)}
        if clashes := names & taken:
            raise UsageError(
                f"The array {array!r} needs the name {min(clashes)!r}, which is already a feature or a column of the "
                "index. Rename one of them."
            )
        taken |= names
