"""Keeps one scan under two ids out of two splits or folds. Only the written records' checksums can show it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io.dataset.copies import KEY_COLUMNS, find_copies, pixel_keys
from imaging_io.dataset.index import count_records, read_index_files
from imaging_io.dataset.ledger import Row
from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import Manifest
from transforms.core.run import Run
from transforms.core.split_names import FOLD, TRAIN
from transforms.output.contents import as_indexed, without_sources

_COLUMNS = ("group", "source", "shard", "id", *KEY_COLUMNS)


def placement_columns(manifest: Manifest) -> list[str]:
    """The columns that say which split and fold a record is in. Empty for one split without folds."""
    if FOLD in manifest.features and not manifest.features[FOLD].label:
        return ["split", FOLD]
    return ["split"] if len(manifest.splits) > 1 else []


class Copies:
    """Finds patients who share a scan, and so are one person, but lie in different splits or folds.

    One of those places is kept, and this run's sources in the others are left out. `standing` is the dataset that is
    being appended to.
    """

    def __init__(self, run: Run, manifest: Manifest, standing: Manifest | None) -> None:
        self._run, self._manifest = run, manifest
        self._verdicts: dict[str, Row] = {}  # by `as_indexed(source)`, and by record id for a volume's other files
        self._same_as: dict[str, str] = {}  # from a group that is left out to the group that stays
        apart = placement_columns(manifest)
        if not (apart and (sets := find_copies(run.folder, manifest, apart))):
            return
        place_of = {group: tuple(place) for group, *place in count_records(run.folder, manifest, ["group", *apart])}
        stored = {group for (group,) in count_records(run.folder, standing, ["group"])} if standing else set()
        old_shards, sizes = standing.files() if standing else set(), Counter(place_of.values())
        rows = self._rows_of({group for groups in sets for group in groups})
        for groups in sets:
            # A patient who is already in the dataset stays. Otherwise the one in the smaller split or fold does.
            first = min(groups, key=lambda g: (g not in stored, sizes[place_of[g]], place_of[g][0] != TRAIN, g))
            others = sorted(group for group in groups if place_of[group] != place_of[first])
            self._same_as |= {group: first for group in others if group not in stored}
            kept = rows.filter(pc.field("group").isin(sorted(groups.difference(others))))
            self._judge(rows.filter(pc.is_in(rows["group"], pa.array(others, pa.string()))), kept, old_shards, stored)

    def manifest(self) -> Manifest:
        return without_sources(self._run, self._manifest, self._verdicts)

    def rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            verdict = self._verdicts.get(as_indexed(row["source"])) or self._verdicts.get(row.get("volume", ""))
            yield row | verdict if verdict and row["status"] == "ok" else row

    def link(self, link: Link) -> Link:
        """Links each patient left out to the one who stayed, so that an append gives both one split and fold."""
        same = {link.key_of(group): link.key_of(first) for group, first in self._same_as.items()}
        return replace(link, aliases={key: same.get(main, main) for key, main in link.aliases.items()} | same)

    def notes(self) -> list[str]:
        if not self._verdicts:
            return []
        return ["Some scans are copies of scans in another split or fold, and were left out. See sources.csv."]

    def _rows_of(self, groups: Collection[str]) -> pa.Table:
        tables = read_index_files(self._run.folder, self._manifest, _COLUMNS)
        return pa.concat_tables(rows.filter(pc.field("group").isin(sorted(groups))) for rows in tables)

    def _judge(self, rows: pa.Table, kept: pa.Table, old_shards: Collection[str], stored: Collection[str]) -> None:
        """Gives each new source in `rows` a verdict: skipped if most of its images are in `kept`, else failed."""
        original_of = dict(zip(pixel_keys(kept).tolist(), kept["source"].to_pylist(), strict=True))
        is_shared = np.isin(pixel_keys(rows), list(original_of))
        sources = rows["source"].to_pylist()
        records, shared = Counter(sources), Counter(np.array(sources, object)[is_shared])
        originals = {
            source: original_of[key]
            for source, key in zip(sources, pixel_keys(rows).tolist(), strict=True)
            if key in original_of
        }
        for row in rows.to_pylist():
            if row["shard"] in old_shards:
                continue
            source = row["source"]
            if 2 * shared[source] > records[source]:
                detail = f"It has the pixels of {originals[source]}, which lies in another split or fold."
                verdict = {"status": "skipped", "reason": "duplicate", "detail": detail}
            else:
                detail = (
                    f"Its patient shares a scan with the patient of {kept['source'][0]}, who lies in another split or "
                    "fold. "
                ) + ("Re-split with repack." if row["group"] in stored else "--mode=append adds it on that side.")
                verdict = {"status": "failed", "reason": "patient_in_other_split", "detail": detail}
            # A patch's id is its volume's, and then its corner.
            volume = row["id"].rsplit("_", 3)[0] if "patch_corner" in self._manifest.features else row["id"]
            self._verdicts[source] = self._verdicts[volume] = verdict | {"records": 0}
