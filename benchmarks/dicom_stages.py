"""Runs the DICOM job with its usual flags, then prints the CPU seconds of the launcher and of each stage as JSON.

The first argument says how many times smaller than usual the units are to be, in bytes.
Linux only, where workers are forked and so inherit the timer.
"""

import json
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import Any, TextIO
from unittest import mock

from pipelines import dicom
from pipelines.cli import launch

LAUNCHER = "the launcher"


def stage_times(shrinking: float) -> dict[str, list[float]]:
    """Each bundle's CPU time, by stage. It includes what its worker did since the last one, such as imports."""
    names, new_pipeline = dict[str, str](), launch.new_pipeline

    def with_timers(*args: Any) -> Any:  # no sooner, so that the command imports Beam in its own way
        from transforms.dicom import units

        patches.enter_context(mock.patch.object(units, "_UNIT_BYTES", units._UNIT_BYTES / shrinking))
        _add_timers(patches, names, log)
        return new_pipeline(*args)

    with (
        tempfile.TemporaryFile("a+") as log,
        ExitStack() as patches,
        mock.patch.object(launch, "new_pipeline", with_timers),
    ):
        if status := dicom.main():
            sys.exit(status)
        times = defaultdict(list, {LAUNCHER: [time.process_time()]})
        log.seek(0)
        for stage, seconds in map(str.split, log):
            times[names[stage] or "Beam's own"].append(float(seconds))
    return times


def _add_timers(patches: ExitStack, names: dict[str, str], log: TextIO) -> None:
    from pipelines.runners import worker
    from pipelines.runners.worker_pool import WorkerPool

    process, run, counted = worker._process, WorkerPool.run, [0.0]

    def named(pool: WorkerPool, descriptor: Any, *args: Any) -> Any:
        steps = (step.unique_name.split("/") for step in descriptor.transforms.values())
        names[descriptor.id] = ", ".join(
            sorted({step[-3 if step[-2] == "Step" else -2] for step in steps if step[1:] and step[-1] == "Run"})
        )
        return run(pool, descriptor, *args)

    def timed(handler: Any, request: Any, elements: list[Any]) -> Any:
        result = process(handler, request, elements)
        before, counted[0] = counted[0], time.process_time()
        print(request.process_bundle.process_bundle_descriptor_id, counted[0] - before, file=log, flush=True)
        return result

    patches.enter_context(mock.patch.object(WorkerPool, "run", named))
    patches.enter_context(mock.patch.object(worker, "_process", timed))


if __name__ == "__main__":
    print(json.dumps(stage_times(float(sys.argv.pop(1)))))
