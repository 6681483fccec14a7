"""What a finishing run keeps of the dataset that it appends to."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.index import read_index_file
from imaging_io.ledger import Row, read_ledger
from imaging_io.listing import is_excluded
from imaging_io.manifest import Shard
from transforms.earlier import Earlier
from transforms.parts import Part, write_index
from transforms.run import Run


class CarriedOver:
    """This run's row for a source replaces the earlier one, and so do its records."""

    def __init__(self, run: Run, parts: Sequence[Part]) -> None:
        self._run, self._parts, self._earlier = run, parts, Earlier(run)
        self.manifest = self._earlier.manifest
        is_whole = {
            row["source"]: row["status"] == "ok" or row["reason"] == "thinned"
            for row in (self._new_rows() if run.appending else ())
            if row["reason"] != "limit"  # which says nothing new of a source
        }
        self._standing, self._remade = set[str](), set[str]()
        for row in self._earlier.rows():
            if row["source"] not in is_whole:
                self._standing.add(row["source"])
            elif row["records"]:
                self._remade.add(row["source"])
        if lost := [source for source in self._remade if not is_whole[source]]:
            raise _would_lose(min(lost))

    def rows(self) -> Iterator[Row]:
        """The earlier rows that stand, then this run's."""
        for row in self._earlier.rows():
            if row["source"] not in self._standing:
                continue
            if row["status"] == "failed" and self._is_withdrawn(row["source"]):
                detail = f"It failed in an earlier run ({row['reason']}), and has since been removed or excluded."
                row |= {"status": "skipped", "reason": "withdrawn", "detail": detail}
            yield row
        yield from (row for row in self._new_rows() if row["source"] not in self._standing)

    def contents(self) -> tuple[Sequence[str], list[tuple[str, Shard]]]:
        """The earlier index files, and the earlier shards with their splits, less the records that were made again."""
        if not self.manifest:
            return (), []
        index, dropped = self._index_less_remade() if self._remade else (self.manifest.index, set())
        splits = self.manifest.splits.items()
        return index, [(split, shard) for split, shards in splits for shard in shards if shard.path not in dropped]

    def _index_less_remade(self) -> tuple[Sequence[str], set[str]]:
        """Also returns the shards that go."""
        assert self.manifest
        remade = pa.array([source.encode(errors="backslashreplace").decode() for source in self._remade])
        index, dropped = [], set[str]()
        for number, name in enumerate(self.manifest.index, 1 + max(part.number for part in self._parts)):
            table = read_index_file(self._run.folder, self.manifest, name)
            is_remade = pc.is_in(table["source"], remade)
            shards, rest = table["shard"].filter(is_remade).unique(), table.filter(pc.invert(is_remade))
            if sharing := rest["source"].filter(pc.is_in(rest["shard"], shards)).to_pylist():
                raise _would_lose(sharing[0])
            dropped.update(shards.to_pylist())
            if len(rest):
                index.append(write_index(self._run, number, rest) if len(shards) else name)
        return index, dropped

    def _new_rows(self) -> Iterator[Row]:
        return (row for part in self._parts for row in read_ledger(part.ledger))

    def _is_withdrawn(self, source: str) -> bool:
        return is_excluded(source, getattr(self._run.settings, "exclude", ())) or storage.stat(source) is None


def _would_lose(source: str) -> UsageError:
    return UsageError(
        f"{source} is already in the dataset, and this run would take its records out. "
        "Leave it and its series out with --exclude, or use --mode=overwrite."
    )
