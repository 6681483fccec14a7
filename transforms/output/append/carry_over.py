"""What a finishing run keeps of the dataset that it appends to."""

import posixpath
from collections.abc import Iterator, Sequence

from imaging_io import storage
from imaging_io.dataset.ledger import Row, read_ledger
from imaging_io.dataset.manifest import Manifest
from imaging_io.listing import is_excluded
from transforms.core.run import Run
from transforms.output.append.earlier import Earlier
from transforms.output.contents import with_sources_moved, without_sources, would_lose
from transforms.output.parts import Part


class CarriedOver:
    """This run's row for a source replaces the earlier one, and so do its records. A source may have moved."""

    def __init__(self, run: Run, parts: Sequence[Part]) -> None:
        self._run, self._parts, self._earlier = run, parts, Earlier(run)
        self._moves: dict[str, Row] = {}
        self._is_whole: dict[str, bool] = {}
        for row in self._part_rows() if run.appending else ():
            if "was" in row:
                self._moves[row["was"]] = row
            elif row["reason"] != "limit":  # which says nothing new of a source
                self._is_whole[row["source"]] = row["status"] == "ok" or row["reason"] == "thinned"
        self._arrivals = {row["source"] for row in self._moves.values()}
        self._moved_folders = {_moved_folder(old, row["source"]) for old, row in self._moves.items()}
        self._standing, self._remade = set[str](), set[str]()
        for row in self._earlier_rows():
            if row["source"] not in self._is_whole:
                self._standing.add(row["source"])
            elif row["records"]:
                self._remade.add(row["source"])
        if lost := [source for source in self._remade if not self._is_whole[source]]:
            raise would_lose(min(lost))

    def rows(self) -> Iterator[Row]:
        """The earlier rows that stand, then this run's."""
        for row in self._earlier_rows():
            if row["source"] not in self._standing:
                continue
            if row["status"] == "failed" and self._is_withdrawn(row["source"]):
                detail = f"It failed in an earlier run ({row['reason']}), and has since been removed or excluded."
                row |= {"status": "skipped", "reason": "withdrawn", "detail": detail}
            yield row
        yield from (row for row in self._part_rows() if "was" not in row and row["source"] not in self._standing)

    def manifest(self) -> Manifest | None:
        """The earlier dataset, with its sources' new paths, and less the records that were made again."""
        if not (manifest := self._earlier.manifest):
            return None
        moves = {old: row["source"] for old, row in self._moves.items() if row["source"] != old}
        return without_sources(self._run, with_sources_moved(self._run, manifest, moves), self._remade)

    def _earlier_rows(self) -> Iterator[Row]:
        for row in self._earlier.rows():
            source = row["source"]
            if move := self._moves.get(source):
                row |= {"moved_from": row.get("moved_from", source)} if move["source"] != source else {}
                yield row | {"source": move["source"], "stamp": move["stamp"]}
            elif source in self._arrivals:
                if row["status"] == "ok":
                    raise would_lose(source)
            elif row["status"] == "ok" or not self._has_moved_along(source):
                yield row

    def _has_moved_along(self, source: str) -> bool:
        """Whether a file that gave no records has a new row, in the folder that its neighbours moved to."""
        paths = (new + source.removeprefix(old) for old, new in self._moved_folders if source.startswith(old))
        return any(path != source and path in self._is_whole for path in paths)

    def _part_rows(self) -> Iterator[Row]:
        return (row for part in self._parts for row in read_ledger(part.ledger))

    def _is_withdrawn(self, source: str) -> bool:
        return is_excluded(source, getattr(self._run.settings, "exclude", ())) or storage.stat(source) is None


def _moved_folder(old: str, new: str) -> tuple[str, str]:
    """The outermost folder whose move would take a file from the one path to the other: before, and after."""
    old, new = posixpath.dirname(old), posixpath.dirname(new)
    while posixpath.basename(old) == posixpath.basename(new) != "":
        old, new = posixpath.dirname(old), posixpath.dirname(new)
    return posixpath.join(old, ""), posixpath.join(new, "")
