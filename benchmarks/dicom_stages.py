"""Runs the DICOM job with its usual flags, then prints the CPU seconds of the launcher and of each stage as JSON.

Linux only, where workers are forked and so inherit the timer.
"""

import json
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any
from unittest import mock

from pipelines import dicom
from pipelines.runners import worker
from pipelines.runners.worker_pool import WorkerPool

LAUNCHER = "the launcher"


def stage_times(flags: list[str]) -> dict[str, list[float]]:
    """Each bundle's CPU time, by stage. It includes what its worker did since the last one, such as imports."""
    names, process, run, counted = {}, worker._process, WorkerPool.run, [0.0]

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

    with (
        tempfile.TemporaryFile("a+") as log,
        mock.patch.object(WorkerPool, "run", named),
        mock.patch.object(worker, "_process", timed),
    ):
        if status := dicom.main(flags):
            sys.exit(status)
        times = defaultdict(list, {LAUNCHER: [time.process_time()]})
        log.seek(0)
        for stage, seconds in map(str.split, log):
            times[names[stage] or "Beam's own"].append(float(seconds))
    return times


if __name__ == "__main__":
    print(json.dumps(stage_times(sys.argv[1:])))
