"""What --mode=append must know of the dataset that it adds to."""

from collections import Counter
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow.compute as pc

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.index import count_records, read_index_file
from imaging_io.ledger import Row, read_ledger
from imaging_io.manifest import Feature, Manifest, merge_features
from imaging_io.names import find_column
from transforms.batch import Stamp
from transforms.run import Run, digest


def stamp(*identity: Any, place: Any = None) -> Stamp:
    """`identity` is a source's files (FileInfo) and labels, and `place` what the other sources make of it."""
    return Stamp(digest(*identity), digest(place))


class Settled(NamedTuple):
    """What an earlier run made of a source."""

    in_dataset: bool
    records: int | Fraction  # the files of a volume each have a share of it
    stamp: Stamp

    def is_done(self, source: str, current: Stamp) -> bool:
        """Whether the source is as it was, its place aside."""
        is_same = self.stamp.identity == current.identity
        if self.in_dataset and not is_same:
            raise UsageError(
                f"{source} is in the dataset, but the file or its labels have changed since. --mode=append only adds: "
                "leave it out with --exclude, or use --mode=overwrite."
            )
        return is_same

    def holds(self, frame: int) -> bool:
        return not self.stamp.frames or bool(int(self.stamp.frames, 16) >> frame & 1)


class Earlier:
    """The standing dataset when appending, and an empty one otherwise. Reads only what is asked of it."""

    def __init__(self, run: Run) -> None:
        self.folder = storage.absolute(run.settings.output)
        self.manifest = Manifest.read(self.folder) if run.appending else None

    def rows(self) -> Iterator[Row]:
        if self.manifest:
            yield from read_ledger(storage.join(self.folder, self.manifest.ledger))

    def count_records(self, *columns: str) -> Counter[tuple[Any, ...]]:
        """By the values of these columns of the index."""
        return count_records(self.folder, self.manifest, columns) if self.manifest else Counter()

    def values_in(self, split: str, column: str) -> Iterator[Any]:
        """A feature's value in each record of a split."""
        if self.manifest and (name := find_column(column, self.manifest.features)):
            for path in self.manifest.index:
                table = read_index_file(self.folder, self.manifest, path, ["split", name])
                yield from table.filter(pc.field("split") == split)[name].to_pylist()

    def settled(self, source: str) -> Settled | None:
        """None for a new source, and for a failed or skipped one, which gets another try."""
        return self._settled.get(source)

    def is_done(self, source: str, current: Stamp) -> bool:
        return source in self._settled and self._settled[source].is_done(source, current)

    def check_features(self, labels: Mapping[str, Feature]) -> None:
        """Refuses label columns that differ from the dataset's, before any pixel is decoded."""
        if self.manifest and self.manifest.records():
            stored = sorted(name for name, feature in self.manifest.features.items() if feature.label)
            if stored != (given := sorted(name for name, feature in labels.items() if feature.label)):
                raise UsageError(
                    f"{self.folder} stores the labels {stored}, but this run has {given}. "
                    "Give --mode=append a table with the same columns, or use --mode=overwrite."
                )
            merge_features(self.manifest.features, labels)

    @cached_property
    def _settled(self) -> dict[str, Settled]:
        files_of, records_of = Counter[str](), Counter[str]()
        for row in self.rows():
            if row["status"] == "ok" and (volume := row.get("volume")):
                files_of[volume] += 1
                records_of[volume] += row["records"]  # several, where a file's frames make several volumes

        def settled(row: Row) -> Settled:
            in_dataset, volume = row["status"] == "ok", row.get("volume")
            records = Fraction(records_of[volume], files_of[volume]) if in_dataset and volume else row["records"]
            return Settled(in_dataset, records, Stamp(*row["stamp"]))

        return {
            row["source"]: settled(row)
            for row in self.rows()
            if row["status"] in ("ok", "empty") or row["reason"] == "thinned"
        }
