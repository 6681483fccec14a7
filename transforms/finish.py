"""Finishes a dataset inside the graph, since a launcher may not wait: the accounts, the commit and the sweep."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import apache_beam as beam

from imaging_io import storage
from imaging_io.errors import StorageError, UsageError
from imaging_io.ledger import COLUMNS, SOURCES_NAME, STATUSES, Row, read_ledger, write_ledger, write_sources_csv
from imaging_io.manifest import MARKER, WORK_FOLDER, Manifest, Shard, merge_features
from transforms.carry_over import CarriedOver
from transforms.job_settings import DatasetSettings
from transforms.label_settings import in_order
from transforms.parts import Part, Written, finish_part
from transforms.report import write_report
from transforms.run import Run

# Every name that a run writes outside _work/, whole or half-written. Nothing else is ever deleted.
_OURS = re.compile(
    r"(([^/]+)/\2-[0-9a-f]{20}-\d+\.(tfrecord|parquet|tar)|index/(index|_sources)-[0-9a-f]{20}(-\d+\.parquet|\.jsonl))"
    r"(\.\w+\.partial)?|(dataset\.json|sources\.csv|report\.html)\.\w+\.partial"
)

Accounts = Callable[[Run, Iterator[Row]], Iterable[Row]]


class FinishDataset(beam.PTransform):
    """Groups receipts by part, rejects sources that failed or lack a unit, and commits. Emits the dataset's folder.

    `accounts(run, rows)` may rewrite the rows of sources.csv.
    """

    def __init__(self, settings: DatasetSettings, accounts: Accounts | None = None) -> None:
        super().__init__()
        self._settings, self._accounts = settings, accounts

    def expand(self, written: beam.PCollection[tuple[int, Written]]) -> beam.PCollection[str]:
        run = Run.of(written.pipeline, self._settings)
        parts = written | beam.GroupByKey() | "FinishPart" >> run.step(finish_part)
        return parts | "Commit" >> run.gather(_commit, self._accounts)


def _commit(run: Run, parts: list[Part], accounts: Accounts | None) -> Iterator[str]:
    if run.settings.plan_only:
        return
    manifest = Manifest.read(run.folder)
    if manifest is None or manifest.generation < run.generation:
        manifest = _assemble(run, sorted(parts, key=lambda part: part.number), accounts)
        manifest.write(run.folder)
    elif manifest.facts["runs"][-1] != run.fingerprint:  # otherwise this very step ran before
        raise UsageError(f"Another job finished a dataset in {run.folder} meanwhile. Give each job its own --output.")
    _sweep(run, manifest)
    yield run.folder


def _assemble(run: Run, parts: Sequence[Part], accounts: Accounts | None) -> Manifest:
    """Writes all that the manifest will list, and returns it."""
    carried = CarriedOver(run, parts)
    base = carried.manifest
    ledger = f"index/_sources-{run.fingerprint}.jsonl"
    rows = carried.rows()
    statuses, extra_columns = _write_accounts(run, ledger, accounts(run, rows) if accounts else rows)
    index, old_shards = carried.contents()
    splits: dict[str, list[Shard]] = defaultdict(list)
    for split, shard in (*old_shards, *(entry for part in parts for entry in part.shards)):
        splits[split].append(shard)
    facts = _facts(run, base.facts if base else {})
    failures = statuses["failed"] - facts.get("inherited_failures", 0)  # repack does not judge its input's again
    manifest = Manifest(
        kind=run.settings.kind,
        format=run.settings.format,
        settings=run.settings.values(),
        features=merge_features(base.features if base else {}, *(part.features for part in parts)),
        splits={name: tuple(splits[name]) for name in in_order(splits)},
        sources={status: statuses[status] for status in STATUSES},
        too_many_failed=failures > run.settings.max_failed * (statuses.total() - statuses["skipped"]),
        index=(*index, *(part.index for part in parts if part.index)),
        ledger=ledger,
        generation=run.generation,
        facts=facts,
    )
    _check_present(run, manifest)
    # Neither replaces the standing dataset's until both are written, so that a failure leaves that one true.
    with storage.create(run.path(SOURCES_NAME)) as stream:
        write_sources_csv(stream, read_ledger(run.path(ledger)), extra_columns)
        write_report(run, manifest)
    return manifest


def _write_accounts(run: Run, ledger: str, rows: Iterable[Row]) -> tuple[Counter[str], list[str]]:
    """Returns the count of each status, and the columns beyond the usual ones."""
    statuses, columns = Counter[str](), dict[str, Any]()

    def tally(row: Row) -> Row:
        statuses[row["status"]] += 1
        columns.update(row)
        return row

    write_ledger(run.path(ledger), map(tally, rows))
    return statuses, [name for name in columns if name not in (*COLUMNS, "stamp")]


def _facts(run: Run, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """This run's facts replace the earlier ones, except that mappings add up."""
    noted = run.noted()
    grown = {name: earlier.get(name, {}) | value for name, value in noted.items() if isinstance(value, dict)}
    return {**earlier, **noted, **grown, "runs": [*earlier.get("runs", ()), run.fingerprint]}


def _listed(manifest: Manifest) -> set[str]:
    return {manifest.ledger, *manifest.index, *(shard.path for shards in manifest.splits.values() for shard in shards)}


def _present(run: Run) -> set[str]:
    return {file.path.removeprefix(f"{run.folder}/") for file in storage.walk(run.folder)}


def _check_present(run: Run, manifest: Manifest) -> None:
    if missing := _listed(manifest) - _present(run):
        remedy = " Restore it, or use --mode=overwrite." if run.appending else ""
        raise StorageError(f"{run.path(min(missing))} has vanished, so the dataset was not finished.{remedy}")


def _sweep(run: Run, manifest: Manifest) -> None:
    """Deletes our files that the manifest does not list, and the work of runs that have no share in it."""
    kept_work = (MARKER, *(f"{WORK_FOLDER}/{fingerprint}/" for fingerprint in manifest.facts["runs"]))
    stale = [
        run.path(path)
        for path in _present(run) - _listed(manifest)
        if _OURS.fullmatch(path) or (path.startswith(f"{WORK_FOLDER}/") and not path.startswith(kept_work))
    ]
    storage.delete(stale)
    if not storage.is_remote(run.folder):
        for folder in {os.path.dirname(path) for path in stale}:
            with suppress(OSError):
                os.removedirs(folder)  # only as far as they are empty
