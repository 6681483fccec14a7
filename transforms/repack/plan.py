"""Plans a repack in one process that streams the index: each unit is the index rows of one new shard."""

import functools
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from imaging_io import storage
from imaging_io.dataset.arrays import by_record
from imaging_io.dataset.copies import find_copies
from imaging_io.dataset.index import CHUNK_ROWS, count_records, recoded
from imaging_io.dataset.link import FORMAT_1_FACTS, Link
from imaging_io.dataset.manifest import (
    PIXEL_HASH,
    Feature,
    Manifest,
    check_array_names,
    index_columns,
    indexed_features,
)
from imaging_io.dataset.shards import SHARD_FORMATS
from imaging_io.errors import SourceError, UsageError
from imaging_io.names import find_column
from transforms.cohort.labels import Labels
from transforms.cohort.record_join import keyed_chunks
from transforms.cohort.splits import draw
from transforms.core.batch import Batch, Outcome, Unit
from transforms.core.run import Run, digest
from transforms.core.split_names import in_order
from transforms.output.copies import placement_columns
from transforms.repack.pixels import Recoding
from transforms.repack.regroup import Regrouping, split_apart
from transforms.repack.settings import ROW, RepackSettings
from transforms.repack.spill import Spill
from transforms.repack.subset import subset

_SIZED_ROWS = 2048  # turned into Python values at a time
_SIZE = "\0size"  # no feature is named so


@dataclass(frozen=True)
class ShardPlan:
    rows_path: str  # a file of the shard's index rows; the local runner would hold all units' rows in memory
    recoding: Recoding
    first_row: int

    def rows(self) -> pa.Table:
        return pa.ipc.open_stream(storage.read_bytes(self.rows_path)).read_all()


def plan_units(run: Run[RepackSettings], labels: Labels, manifest: Manifest, recoding: Recoding) -> Iterator[Unit]:
    settings = run.settings
    features = indexed_features(manifest.features)
    if manifest.settings.get("row_numbers"):
        del features[ROW]

    regroups = settings.labels_csv or settings.splits or settings.folds or settings.group_by or settings.patient_regex
    link = _input_link(settings.folder, manifest, is_needed=bool(regroups))
    old_chunks = functools.partial(keyed_chunks, settings.folder, manifest, link or Link())
    regrouping = (
        Regrouping(old_chunks, manifest, link, features, labels.table(), settings) if link and regroups else None
    )
    if regrouping:
        features, link = regrouping.features, regrouping.link
    elif link and manifest.link is None:
        link = _upgraded(settings.folder, manifest, link)

    def chunks() -> Iterator[pa.Table]:
        for rows in old_chunks():
            rows = (regrouping.apply(rows) if regrouping else rows).select([*features, *index_columns(recoding.old)])
            yield recoded(rows, "group", link.groups.__getitem__) if link else rows

    if settings.row_numbers and find_column(ROW, features):
        raise UsageError(f"--row_numbers stores {ROW}, but {settings.folder} has a feature of that name. Leave it out.")
    stored = features | ({ROW: Feature("int64")} if settings.row_numbers else {})
    if recoding.drops_image:
        if find_column(PIXEL_HASH, features):
            raise UsageError(
                f"{settings.folder} has a feature {PIXEL_HASH}, so its image must stay. Add it to --store."
            )
        stored[PIXEL_HASH] = Feature("int64")
    check_array_names(recoding.new, stored)
    old_shards = [[vars(shard) for shard in shards] for shards in manifest.splits.values()]
    origin = digest(manifest.facts.get("runs"), old_shards, labels.version, recoding.encoder)
    done = 0
    for number, (split, rows) in enumerate(
        _shards(subset(chunks, features, settings), manifest, stored, recoding, settings)
    ):
        name = run.unit_name(origin, number)
        work = ShardPlan(run.work_path("rows", name), recoding, done + 1)
        if not settings.plan_only:
            _write_rows(work.rows_path, rows.drop_columns(_SIZE))
        batch = Batch((), part=1 + done // CHUNK_ROWS, order=(number,), unit=name, split=split, features=stored)
        yield Unit(batch, work, len(rows), encoded_bytes=int(rows[_SIZE].to_numpy().sum()))
        done += len(rows)
    if regrouping and regrouping.unlabelled:
        yield _stopped(regrouping.unlabelled)
    run.note("repack", _facts(settings, manifest, regrouping.facts if regrouping else {}, done))
    if link:
        run.note_link(link)


def _input_link(folder: str, manifest: Manifest, is_needed: bool) -> Link | None:
    try:
        return Link.of(folder, manifest)
    except UsageError:
        if is_needed:
            raise
        return None


def _upgraded(folder: str, manifest: Manifest, link: Link) -> Link:
    """A link with new names for the groups of a format 1 dataset, in which they are hashes of patients' ids.

    Format 1 did not keep copies of one scan out of two splits or folds, so a dataset that has such copies is refused.
    """
    if (apart := placement_columns(manifest)) and (copies := find_copies(folder, manifest, apart)):
        source_of = dict(count_records(folder, manifest, ["group", "source"]).keys())
        one, other = (source_of[group] for group in sorted(copies[0])[:2])
        raise split_apart(one, other, folder)
    found = count_records(folder, manifest, ["slide_id", "series_uid", "group"])
    return link.naming((slide or series or "", key) for slide, series, key in found)


def _shards(
    kept: Iterator[tuple[str, pa.Table]],
    manifest: Manifest,
    features: Mapping[str, Feature],
    recoding: Recoding,
    settings: RepackSettings,
) -> Iterator[tuple[str, pa.Table]]:
    """The rows of each new shard, in the order in which dataset.json will list them."""
    room = settings.shard_mb * 1e6 - SHARD_FORMATS[str(settings.format)].overhead({**features, **recoding.new})
    totals, largest, seen = Counter[str](), 0, 0
    with tempfile.TemporaryDirectory(prefix="microtome-repack-") as folder:
        spill = Spill(folder, manifest.records(), 2**64 if settings.shuffle else manifest.records())
        for split, rows in kept:
            sizes = _record_sizes(rows, recoding, settings)
            shuffled = (draw(settings.seed, "shuffle", one) for one in rows["id"].to_pylist())
            keys = np.fromiter(shuffled if settings.shuffle else range(seen, seen + len(rows)), np.uint64)
            spill.add(split, rows.append_column(_SIZE, pa.array(sizes)), keys)
            totals[split] += int(sizes.sum())
            largest, seen = max(largest, int(sizes.max())), seen + len(rows)
        for split in in_order(totals):
            # A shard's last record can run past its even share of the bytes, so each leaves room for the largest.
            count = 1 if totals[split] <= room else math.ceil(totals[split] / max(room - largest, room / 2, 1))
            yield from ((split, rows) for rows in _cut(spill.sorted(split), totals[split] / count))


def _record_sizes(rows: pa.Table, recoding: Recoding, settings: RepackSettings) -> np.ndarray:
    """The writer's own bound on each record's bytes, so that it never has to cut a planned shard in two."""
    size_bound = SHARD_FORMATS[str(settings.format)].size_bound
    row = {ROW: 10**12} if settings.row_numbers else {}  # longer than any row's number
    row |= {PIXEL_HASH: -(2**63)} if recoding.drops_image else {}
    batches = rows.drop_columns(list(index_columns(recoding.old))).to_batches(_SIZED_ROWS)
    records = (record for batch in batches for record in batch.to_pylist())
    lengths = by_record([column.tolist() for column in recoding.lengths(rows).values()], len(rows))
    by_array = (dict(zip(recoding.new, one, strict=True)) for one in lengths)
    return np.array([size_bound(record | row, one) for record, one in zip(records, by_array, strict=True)])


def _cut(tables: Iterator[pa.Table], share: float) -> Iterator[pa.Table]:
    """The rows in tables of about `share` bytes. A record goes to the table in which its first byte falls."""
    passed, current, pending = 0, 0, list[pa.Table]()
    for rows in tables:
        sizes = rows[_SIZE].to_numpy()
        numbers = (passed + sizes.cumsum() - sizes) // share
        passed += int(sizes.sum())
        for number, start, count in zip(*np.unique(numbers, return_index=True, return_counts=True), strict=True):
            if number != current:
                yield pa.concat_tables(pending)
                current, pending = number, []
            pending.append(rows.slice(start, count))
    yield pa.concat_tables(pending)


def _write_rows(path: str, rows: pa.Table) -> None:
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with storage.create(path) as file, pa.ipc.new_stream(file, rows.schema, options=options) as stream:
        stream.write_table(rows)


def _stopped(errors: Mapping[str, SourceError]) -> Unit:
    return Unit(Batch(tuple(Outcome(source).stopped(error) for source, error in errors.items())))


def _facts(settings: RepackSettings, manifest: Manifest, found: Mapping[str, Any], records: int) -> dict[str, Any]:
    """The input's facts, brought up to date, with the settings of each dataset that this one descends from."""
    failed = manifest.sources.get("failed", 0)
    notes = [f"{records:,} of the {manifest.records():,} records of {settings.folder} are kept."]
    notes += [f"{failed:,} source(s) had already failed in that dataset."] * bool(failed)
    return {
        **{name: fact for name, fact in manifest.facts.items() if name not in FORMAT_1_FACTS},
        **found,
        "notes": notes + found.get("notes", []),
        "inherited_failures": failed,
        "repacked_from": [
            *manifest.facts.get("repacked_from", ()),
            {"path": settings.folder, "settings": manifest.settings},
        ],
    }
