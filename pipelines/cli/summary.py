"""What a command prints when it ends."""

from collections.abc import Iterable, Mapping, Sequence

from imaging_io.dataset.ledger import SOURCES_NAME, STATUSES
from imaging_io.dataset.manifest import Manifest
from transforms.core.dispatch import PROBLEMS_SHOWN, Totals
from transforms.core.run import Run
from transforms.output.report import REPORT_NAME, readable_size
from transforms.output.troubles import Troubles


def print_plan(run: Run) -> None:
    plan = Totals.read(run) or Totals()
    print(f"Plan for {run.settings.output} (nothing was written)")
    if plan.sources:  # repack plans records, not sources
        print(f"  sources   {_statuses(plan.sources)}")
    print(f"  expected  {plan.records:,} records, about {readable_size(plan.bytes)}")
    print(f"  splits    {', '.join(f'{name} {records:,}' for name, records in plan.splits.items()) or 'none'}")
    _print_notes(run.noted().get("notes", ()))
    _print_problems(plan.problems, plan.sources)


def print_summary(run: Run, manifest: Manifest, troubles: Troubles, seconds: float) -> None:
    size = sum(shard.bytes for shards in manifest.splits.values() for shard in shards)
    print(f"{run.folder} holds {manifest.records():,} records ({readable_size(size)}), after {seconds:,.1f} s")
    skipped, warned, damaged = troubles.skipped, troubles.warned, troubles.damaged
    print(f"  sources   {_statuses(manifest.sources)}")
    if skipped:
        print(f"  skipped   {', '.join(f'{count:,} {reason}' for reason, count in skipped.items())}")
    if warned:
        print(f"  warnings  {warned:,} source{' has' if warned == 1 else 's have'} a warning in {SOURCES_NAME}")
    if manifest.splits:
        print(f"  splits    {', '.join(f'{name} {manifest.records(name):,}' for name in manifest.splits)}")
    _print_notes(
        [*manifest.facts["notes"], *([f"{damaged:,} samples on damaged tiles were dropped."] if damaged else [])]
    )
    _print_problems(troubles.problems, manifest.sources)
    print(f"See {run.path(REPORT_NAME)} and {SOURCES_NAME}.")
    if manifest.too_many_failed:
        mode = "overwrite" if "repacked_from" in manifest.facts else "append"
        print(
            f"More sources failed than --max_failed={run.settings.max_failed:g} allows. The dataset is complete for "
            f"the others. Mend or exclude the failed ones, and run again with --mode={mode}."
        )


def _statuses(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{round(counts[status]):,} {status}" for status in STATUSES if counts.get(status)) or "none"


def _print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print("  note      " + note.replace("\n", "\n            "))


def _print_problems(problems: Sequence[Sequence[str]], counts: Mapping[str, float]) -> None:
    for status, source, detail in problems:
        print(f"  {status:<9} {source}\n            {detail}")
    if (more := round(counts.get("failed", 0) + counts.get("empty", 0)) - PROBLEMS_SHOWN) > 0:
        print(f"  and {more:,} more failed or empty")
