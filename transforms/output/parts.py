"""Settles one part of a dataset from its receipts: a verdict on each source, and the index of the records that stay."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from imaging_io import storage
from imaging_io.dataset.ledger import STATUSES, Row, write_ledger
from imaging_io.dataset.manifest import Feature, Manifest, Shard, merge_features
from transforms.core.batch import Outcome
from transforms.core.receipts import Receipt
from transforms.core.run import Run
from transforms.output.sheets import Sheet, sheets_of

MAX_DAMAGED_SHARE = 0.01


class Written(NamedTuple):
    """Says that a batch is written. It names the unit's receipt; a batch with no unit has none, and brings outcomes."""

    order: tuple[Any, ...]
    unit: str
    outcomes: Sequence[Outcome]


@dataclass(frozen=True)
class Part:
    """The finished work of the batches that share a `part` number."""

    number: int
    # A file in the work folder with a row for each source. A row with `was` is not a verdict: it says that a source
    # which the dataset already holds has moved from that path.
    ledger: str
    index: str | None  # relative to the dataset's folder
    shards: Sequence[tuple[str, Shard]]  # each with its split
    features: Mapping[str, Feature]
    sheets: Sequence[Sheet]  # of the ledger's verdicts


def finish_part(run: Run, grouped: tuple[int, Iterable[Written]]) -> Iterator[Part]:
    number, written = grouped[0], sorted(grouped[1], key=lambda item: (item.order, item.unit))
    try:
        # A runner that retries a bundle may deliver a unit twice.
        receipts = list(Receipt.read_each(run, (item.unit for item in written if item.unit)))
    except FileNotFoundError:
        if run.builds_on(Manifest.read(run.folder)):
            raise
        return  # another job has finished in this folder and deleted the receipts; this job's commit will say so
    without_units = [outcome for item in written for outcome in item.outcomes]
    rows = _judge_sources(receipts, [outcome for outcome in without_units if not outcome.was])
    kept = [receipt for receipt in _drop_failed(receipts, rows) if receipt.shards]
    ledger = run.launch_path("parts", f"{number}.jsonl")
    moves = ({"was": one.was, "source": one.source, "stamp": one.stamp} for one in without_units if one.was)
    verdicts = [rows[source] for source in sorted(rows)]
    features = merge_features(*(receipt.features for receipt in kept))
    tables = [receipt.index for receipt in kept]
    # Neither upload waits for the other, and the next part's receipts are read meanwhile.
    with storage.writing_behind():
        write_ledger(ledger, itertools.chain(verdicts, moves))
    with storage.writing_behind():
        index = write_index(run, pa.concat_tables(tables, promote_options="default")) if kept else None
    shards = [(receipt.split, shard) for receipt in kept for shard in receipt.shards]
    yield Part(number, ledger, index, shards, features, list(sheets_of(verdicts)))


def write_index(run: Run, table: pa.Table) -> str:
    """Returns the file's name within the dataset. That has a hash of the rows, so other rows never overwrite them."""
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream, compression="zstd")
    data = stream.getvalue().to_pybytes()
    name = f"index/index-{run.name(hashlib.blake2b(data, digest_size=10).hexdigest())}.parquet"
    storage.write_bytes(run.path(name), data)
    return name


def _judge_sources(receipts: Sequence[Receipt], without_units: Sequence[Outcome]) -> dict[str, Row]:
    outcomes, records = defaultdict(list), Counter[str]()
    for outcome in (*(outcome for receipt in receipts for outcome in receipt.outcomes), *without_units):
        outcomes[outcome.source].append(outcome)
    for receipt in receipts:
        records.update(receipt.records)
    return {source: _judge(heard, records[source]) for source, heard in outcomes.items()}


def _judge(outcomes: Sequence[Outcome], records: int) -> Row:
    worst = max(outcomes, key=lambda outcome: STATUSES.index(outcome.status))
    row: Row = {"source": worst.source, "status": worst.status, "records": records}
    row |= {"reason": worst.reason, "detail": worst.detail, "stamp": worst.stamp}
    counts = Counter[str]()
    for outcome in outcomes:
        counts.update(outcome.counts)
        row |= outcome.facts
    row |= counts
    if worst.status == "failed":
        return row
    if len(outcomes) < worst.units:
        detail = "A step of the pipeline lost part of this source. Steps must pass every batch on: use MapSamples."
        return row | {"status": "failed", "reason": "missing_unit", "detail": detail}
    if counts["damaged"] > MAX_DAMAGED_SHARE * counts["planned"]:
        detail = (
            f"{counts['damaged']} of {counts['planned']} samples lie on corrupt or missing tiles, and the limit is "
            f"{MAX_DAMAGED_SHARE:.0%}. Copy or scan the slide again."
        )
        return row | {"status": "failed", "reason": "damaged", "detail": detail}
    if records or any(outcome.merged and outcome.status == "ok" for outcome in outcomes):
        return row if worst.status == "ok" else row | {"status": "ok", "reason": "", "detail": ""}
    if worst.status == "ok":
        detail = "Every sample was dropped by a filter or by a step of the pipeline. Loosen it to keep some."
        return row | {"status": "empty", "reason": "all_dropped", "detail": detail}
    return row


def _drop_failed(receipts: Sequence[Receipt], rows: dict[str, Row]) -> list[Receipt]:
    """The receipts that hold no record of a failed source.

    Shards are never rewritten, so a source that shares one with a failed source is marked as failed in `rows` too.
    """
    kept = list(receipts)
    while spoilt := [r for r in kept if any(rows[source]["status"] == "failed" for source in r.records)]:
        kept = [receipt for receipt in kept if all(receipt is not other for other in spoilt)]
        for row in (rows[source] for receipt in spoilt for source in receipt.records):
            if row["status"] != "failed":
                detail = "It shares a shard with a failed source. Mend or exclude that, and run with --mode=append."
                row |= {"status": "failed", "reason": "shares_failed_shard", "detail": detail}
            row["records"] = 0
    return kept
