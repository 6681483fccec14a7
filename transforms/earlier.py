"""What --mode=append must know of the dataset that it adds to."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.index import read_index_file
from imaging_io.ledger import Row, read_ledger
from imaging_io.manifest import Feature, Manifest, merge_features
from imaging_io.tables import find_column
from transforms.run import Run, digest
from transforms.splits import Placement, with_aliases


def stamp(*identity: Any, place: Any = None) -> str:
    """For Outcome.stamp. `identity` is a source's files (FileInfo) and labels, and `place` what others make of it."""
    return f"{digest(*identity)}/{digest(place)}"


def with_frames(stamp: str, numbers: Iterable[int]) -> str:
    """The stamp of a source of which the dataset holds just these frames."""
    return f"{stamp}/{sum(1 << number for number in numbers):x}"


class Settled(NamedTuple):
    """What an earlier run made of a source."""

    in_dataset: bool
    records: int | Fraction  # the files of a volume each have a share of it
    stamp: str

    def is_done(self, source: str, current_stamp: str) -> bool:
        """Whether the source is as it was, its place aside."""
        is_same = self.stamp.partition("/")[0] == current_stamp.partition("/")[0]
        if self.in_dataset and not is_same:
            raise UsageError(
                f"{source} is in the dataset, but the file or its labels have changed since. --mode=append only adds: "
                "leave it out with --exclude, or use --mode=overwrite."
            )
        return is_same

    def has_moved(self, current_stamp: str) -> bool:
        return not self.stamp.startswith(current_stamp)

    def holds(self, frame: int) -> bool:
        return all(int(mask, 16) >> frame & 1 for mask in self.stamp.split("/")[2:])


class Earlier:
    """The standing dataset when appending, and an empty one otherwise. Reads only what is asked of it."""

    def __init__(self, run: Run) -> None:
        self._folder = storage.absolute(run.settings.output)
        self.manifest = Manifest.read(self._folder) if run.appending else None

    def rows(self) -> Iterator[Row]:
        if self.manifest:
            yield from read_ledger(storage.join(self._folder, self.manifest.ledger))

    def placements(self) -> dict[str, Placement]:
        """Where each group already lies. It must stay there."""
        if not self.manifest:
            return {}
        tables = index_counts(self._folder, self.manifest, ["group", "split", "fold"])
        rows = (row for table in tables for row in table.to_pylist())
        return with_aliases(
            {row["group"]: Placement(row["split"], row.get("fold")) for row in rows}, self.manifest.facts
        )

    def values_in(self, split: str, column: str) -> Iterator[Any]:
        """A feature's value in each record of a split."""
        if self.manifest and (name := find_column(column, self.manifest.features)):
            for path in self.manifest.index:
                table = read_index_file(self._folder, self.manifest, path)
                yield from table.filter(pc.field("split") == split)[name].to_pylist()

    def settled(self, source: str) -> Settled | None:
        """None for a new source, and for a failed or skipped one, which gets another try."""
        return self._settled.get(source)

    def is_done(self, source: str, current_stamp: str) -> bool:
        return source in self._settled and self._settled[source].is_done(source, current_stamp)

    def check_features(self, labels: Mapping[str, Feature]) -> None:
        """Refuses label columns that differ from the dataset's, before any pixel is decoded."""
        if self.manifest and self.manifest.records():
            stored = sorted(name for name, feature in self.manifest.features.items() if feature.label)
            if stored != (given := sorted(name for name, feature in labels.items() if feature.label)):
                raise UsageError(
                    f"{self._folder} stores the labels {stored}, but this run has {given}. "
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
            return Settled(in_dataset, records, row["stamp"])

        return {
            row["source"]: settled(row)
            for row in self.rows()
            if row["status"] in ("ok", "empty") or row["reason"] == "thinned"
        }


def index_counts(folder: str, manifest: Manifest, columns: Sequence[str]) -> Iterator[pa.Table]:
    """For each index file, the records (`count_all`) of each combination of those columns that it has."""
    for path in manifest.index:
        index = pq.ParquetFile(io.BytesIO(storage.read_bytes(storage.join(folder, path))))
        present = [name for name in columns if name in index.schema_arrow.names]
        table = index.read(present, use_threads=False)
        yield table.group_by(present, use_threads=False).aggregate([([], "count_all")])
