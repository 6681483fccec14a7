"""Finishes a dataset inside the graph, since a launcher may not wait: the accounts, the commit and the sweep."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam

from imaging_io import storage
from imaging_io.annotations.tally import LEFT_OUT, left_out_notes
from imaging_io.dataset.ledger import SOURCES_NAME, STATUSES, Row, join_ledgers, read_ledger, write_ledger
from imaging_io.dataset.link import Link
from imaging_io.dataset.manifest import MANIFEST_NAME, Manifest, Shard, merge_features
from imaging_io.errors import StorageError, UsageError
from transforms.core.dispatch import UNSURE_SPLITS
from transforms.core.folder import list_files
from transforms.core.job_settings import DatasetSettings
from transforms.core.run import COMMIT_LOCK, Run
from transforms.core.split_names import in_order
from transforms.output.append.carry_over import CarriedOver
from transforms.output.copies import Copies
from transforms.output.description import Description
from transforms.output.parts import Part, Written, finish_part
from transforms.output.provenance import Provenance
from transforms.output.sheets import Sheet, read_sheets
from transforms.output.shortcuts import with_shortcuts
from transforms.output.sweep import sweep, sweep_late

Accounts = Callable[[Run, Iterator[Row]], Iterable[Row]]


class FinishDataset(beam.PTransform):
    """Groups receipts by part, rejects sources that failed or lack a unit, and commits. Emits the dataset's folder.

    For records that come from another dataset, `accounts(run, rows)` rewrites the rows of sources.csv.
    """

    def __init__(self, settings: DatasetSettings, provenance: Provenance, accounts: Accounts | None = None) -> None:
        super().__init__()
        self._settings, self._provenance, self._accounts = settings, provenance, accounts

    def expand(self, written: beam.PCollection[tuple[int, Written]]) -> beam.PCollection[str]:
        run = Run.of(written.pipeline, self._settings)
        parts = written | beam.GroupByKey() | "FinishPart" >> run.step(finish_part)
        return parts | "Commit" >> run.gather(_commit, self._provenance, self._accounts)


def _commit(run: Run, parts: list[Part], provenance: Provenance, accounts: Accounts | None) -> Iterator[str]:
    if run.settings.plan_only:
        return
    try:
        is_swept = _try_commit(run, sorted(parts, key=lambda part: part.number), provenance, accounts)
    except Exception:  # also what another job's sweep causes, by deleting this one's files
        if run.builds_on(Manifest.read(run.folder)):
            raise
        is_swept = False
    if not is_swept:
        standing = Manifest.read(run.folder)
        if standing:
            # This run may have written its own account over the other's.
            Description(run, standing, read_sheets(run.path(standing.ledger))).write()
            sweep_late(run)
        if not standing or standing.launch != run.launch:  # otherwise this very step ran before
            raise run.overtaken()
    yield run.folder


def _try_commit(run: Run, parts: Sequence[Part], provenance: Provenance, accounts: Accounts | None) -> bool:
    """False where the folder no longer holds the dataset that this run builds on."""
    path = run.path(MANIFEST_NAME)
    seen, noted, link = storage.together(path, lambda: storage.read_if_present(path), run.noted, run.noted_link)
    standing = None if seen is None else Manifest.parse(seen, path)
    if not run.builds_on(standing):
        return False
    manifest, sheets, writes = _assemble(run, parts, provenance, accounts, noted, link)

    def list_and_check() -> set[str]:
        # Listed before the commit, so that none of these files can belong to a job that builds on it.
        present, *_ = storage.together(path, lambda: list_files(run.folder), *writes)
        if standing and not run.appending:
            _check_replaces(run, standing, manifest)
        _check_present(run, manifest.files() - present - {manifest.ledger})
        return present

    present, description = storage.together(path, list_and_check, lambda: Description(run, manifest, sheets))
    description.write()
    if not storage.swap(path, seen, manifest.to_bytes(), run.path(COMMIT_LOCK)):
        return False
    sweep(run, manifest, present)
    return True


def _assemble(
    run: Run,
    parts: Sequence[Part],
    provenance: Provenance,
    accounts: Accounts | None,
    noted: dict[str, Any],
    link: Link | None,
) -> tuple[Manifest, list[Sheet], list[Callable[[], None]]]:
    """The manifest, the ledger's rows, and the calls that write those of its files that are still to be written."""
    carried = CarriedOver(run, parts)
    base = carried.manifest()
    splits = defaultdict[str, list[Shard]](list, {name: list(s) for name, s in base.splits.items()} if base else {})
    for split, shard in (entry for part in parts for entry in part.shards):
        splits[split].append(shard)
    manifest = Manifest(
        kind=run.settings.kind,
        format=run.settings.format,
        settings=provenance.settings,
        features=merge_features(base.features if base else {}, *(part.features for part in parts)),
        splits={name: tuple(splits[name]) for name in in_order(splits)},
        sources={},
        too_many_failed=False,
        index=(*(base.index if base else ()), *(part.index for part in parts if part.index)),
        ledger=f"index/_sources-{run.name(run.launch)}.jsonl",
        generation=run.generation,
        facts=_facts(run, noted, base.facts if base else {}, splits),
        launch=run.launch,
        steps=tuple(provenance.steps),
        pixels=provenance.pixels,
        link=f"_patients-{run.name(run.launch)}.json" if link else "",
    )
    rows: Iterable[Row] = carried.rows()
    are_rewritten = run.appending or accounts is not None
    if accounts:  # the records of a dataset were kept apart from their copies while they were planned
        rows = accounts(run, iter(rows))
    else:
        copies = Copies(run, manifest, base)
        manifest, rows, link = copies.manifest(), copies.rows(rows), link and copies.link(link)
        manifest.facts["notes"].extend(copies.notes())
        are_rewritten |= bool(copies.notes())
    writes: list[Callable[[], None]] = [partial(link.write, run.path(str(manifest.link)))] if link else []
    ledger = run.path(manifest.ledger)
    if are_rewritten:
        write_ledger(ledger, rows)
        sheets = read_sheets(ledger)
    else:
        writes.append(partial(join_ledgers, ledger, [part.ledger for part in parts]))
        sheets = [sheet for part in parts for sheet in part.sheets]
    return with_shortcuts(run.folder, _with_accounts(run, manifest, sheets), link, sheets), sheets, writes


def _with_accounts(run: Run, manifest: Manifest, sheets: Sequence[Sheet]) -> Manifest:
    statuses, left_out = Counter[str](), Counter[str]()
    for sheet in sheets:
        statuses.update(sheet.column("status"))
        left_out.update(
            {name: sum(filter(None, sheet.column(name))) for name in sheet.names if name.startswith(LEFT_OUT)}
        )
    manifest.facts["notes"].extend(left_out_notes(left_out))
    failures = statuses["failed"] - manifest.facts.get("inherited_failures", 0)  # repack's input has answered for those
    return replace(
        manifest,
        sources={status: statuses[status] for status in STATUSES},
        too_many_failed=failures > run.settings.max_failed * (statuses.total() - statuses["skipped"]),
    )


def _facts(run: Run, noted: dict[str, Any], earlier: Mapping[str, Any], splits: Container[str]) -> dict[str, Any]:
    noted["notes"] += [
        f"The split {split} has no records: none of its sources gave any. See {SOURCES_NAME} for why."
        for split in noted.pop(UNSURE_SPLITS, ())
        if split not in splits
    ]
    return {**earlier, **noted, "runs": [*earlier.get("runs", ()), run.fingerprint]}


def _check_present(run: Run, unseen: Iterable[str]) -> None:
    if missing := [name for name in unseen if not storage.stat(storage.join(run.folder, name))]:
        remedy = " Restore it, or use --mode=overwrite." if run.appending else ""
        raise StorageError(f"{run.path(min(missing))} has vanished, so the dataset was not finished.{remedy}")


def _check_replaces(run: Run, standing: Manifest, new: Manifest) -> None:
    """An overwrite must not lose records to a fault that will pass, such as a share that is not mounted."""
    if not standing.records() or (new.records() and not new.too_many_failed):
        return
    rows = list(read_ledger(run.path(new.ledger)))
    lost = [row for row in rows if row["status"] == "failed"]
    if new.records():
        held = {row["source"] for row in read_ledger(run.path(standing.ledger)) if row["status"] == "ok"}
        # A scan that has moved and cannot be read has only its name to be known by.
        moved = {posixpath.basename(path) for path in held.difference(row["source"] for row in rows)}
        lost = [row for row in lost if row["source"] in held or posixpath.basename(row["source"]) in moved]
        if not lost:
            return
    cause = f"{len(lost):,} source(s) that it holds failed" if new.records() else "no source gave a record"
    example = "".join(f" For example, {row['source']}: {row['detail']}" for row in (lost or rows)[:1])
    allow = ", or allow them with --max_failed" if new.records() else ""
    raise UsageError(
        f"The dataset in {run.folder} was left as it is, since {cause}.{example} Mend or --exclude such sources{allow}"
        ", and run the same command again: finished work is kept."
    )
