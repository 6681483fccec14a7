"""What --mode=append must know of the dataset that it adds to."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow.compute as pc

from imaging_io import storage
from imaging_io.content import Content
from imaging_io.dataset.index import count_records, read_index_files
from imaging_io.dataset.ledger import Row, read_ledger
from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import Feature, Manifest, merge_features
from imaging_io.errors import UsageError
from imaging_io.names import find_column
from imaging_io.storage import FileInfo
from transforms.core.batch import Outcome, Stamp
from transforms.core.run import Run


class Settled(NamedTuple):
    """What an earlier run made of a source."""

    source: str  # its path then
    in_dataset: bool
    records: int | Fraction  # the files of a volume each have a share of it
    stamp: Stamp

    def allows(self, source: str, difference: str | None) -> bool:
        """Whether `source` may count as this one, given how it differs. A change to what is stored is refused."""
        if difference and self.in_dataset:
            known_as = "" if source == self.source else f" as {self.source}"
            raise UsageError(
                f"{source} is in the dataset{known_as}, but has changed since: {difference}. --mode=append only adds. "
                "Leave it out with --exclude, give it a name of its own if it is another scan, or use --mode=overwrite."
            )
        return not difference

    def has_labels(self, source: str, current: Stamp) -> bool:
        return self.allows(source, None if self.stamp.labels == current.labels else "its labels differ")

    def seen_at(self, files: Sequence[FileInfo]) -> Outcome | None:
        """Tells the dataset where its source lies now, so that the next append need not read it. None if it knows."""
        now = tuple(Content.of(file, old.probes) for file, old in zip(files, self.stamp.files, strict=True))
        if (files[0].path, now) == (self.source, self.stamp.files):
            return None
        return Outcome(files[0].path, stamp=self.stamp._replace(files=now), was=self.source)

    def holds(self, frame: int) -> bool:
        return not self.stamp.frames or bool(int(self.stamp.frames, 16) >> frame & 1)


class Earlier:
    """The standing dataset when appending, and an empty one otherwise. Reads only what is asked of it."""

    def __init__(self, run: Run) -> None:
        self.folder = storage.absolute(run.settings.output)
        self.manifest = Manifest.read(self.folder) if run.appending else None
        is_own = self.manifest and self.manifest.launch == run.launch  # a step that runs again after the commit
        if run.appending and not (is_own or run.builds_on(self.manifest)):
            raise run.overtaken()

    @cached_property
    def link(self) -> Link:
        return Link.of(self.folder, self.manifest) if self.manifest else Link()

    def rows(self) -> Iterator[Row]:
        if self.manifest:
            yield from read_ledger(storage.join(self.folder, self.manifest.ledger))

    def count_records(self, *columns: str) -> Counter[tuple[Any, ...]]:
        """By the values of these columns of the index."""
        return count_records(self.folder, self.manifest, columns) if self.manifest else Counter()

    def values_in(self, split: str, column: str) -> Iterator[Any]:
        """A feature's value in each record of a split."""
        if self.manifest and (name := find_column(column, self.manifest.features)):
            for table in read_index_files(self.folder, self.manifest, ["split", name]):
                yield from table.filter(pc.field("split") == split)[name].to_pylist()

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
    def settled(self) -> dict[str, Settled]:
        """By path. Failed and skipped sources are not among them, and get another try."""
        files_of, records_of = Counter[str](), Counter[str]()
        for row in self.rows():
            if row["status"] == "ok" and (volume := row.get("volume")):
                files_of[volume] += 1
                records_of[volume] += row["records"]  # several, where a file's frames make several volumes

        def settled(row: Row) -> Settled:
            in_dataset, volume = row["status"] == "ok", row.get("volume")
            records = Fraction(records_of[volume], files_of[volume]) if in_dataset and volume else row["records"]
            return Settled(row["source"], in_dataset, records, Stamp.from_json(row["stamp"]))

        return {
            row["source"]: settled(row)
            for row in self.rows()
            if row["status"] in ("ok", "empty") or row["reason"] == "thinned"
        }
