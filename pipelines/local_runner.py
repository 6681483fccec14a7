"""Runs a pipeline on this machine: Beam's FnApiRunner, with its bundles handed to a pool of processes.

Beam's own local modes fall short. Its threads share one interpreter lock. Its processes each import Beam again,
listen on every network interface and get one fixed share of the work. DirectRunner first tries a download.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from pipelines.runners.worker_pool import WorkerPool
from transforms.core.notebooks import keep_interactive_beam_optional

# Several bundles for each worker, so that one which finishes early takes over part of the rest.
_BUNDLES_PER_WORKER = 8
_MAX_BUNDLES = 256

keep_interactive_beam_optional()


def usable_cores() -> int:
    """The cores that this process may use, under SLURM's affinity mask or a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    return cores


class LocalRunner(FnApiRunner):
    """`beam.Pipeline(LocalRunner())` uses every core, opens no port and downloads nothing."""

    def __init__(self, workers: int | None = None) -> None:
        super().__init__()
        self._workers = workers or usable_cores()
        self._pool: WorkerPool | None = None

    def start(self, warm_up: Callable[[], object] | None = None) -> None:
        """Starts the workers now, which is quicker before threads run. The first calls `warm_up` meanwhile."""
        self._pool = self._pool or WorkerPool(self._workers, warm_up)

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> Any:
        direct = options.view_as(DirectOptions)
        wanted = min(self._workers * _BUNDLES_PER_WORKER, _MAX_BUNDLES)
        bundles = 1 if self._workers == 1 else max(self._workers, wanted)
        # With direct_num_workers above 1, Beam warns that nothing runs in parallel. `run_stages` sets the real number.
        direct.direct_running_mode, direct.direct_num_workers, self._bundles = "in_memory", 1, bundles
        self.start()
        assert self._pool
        try:
            result = super().run_pipeline(pipeline, options)
            self._pool.stop()
            return result
        finally:
            self._pool.kill()
            self._pool = None

    def run_stages(self, *args: Any) -> Any:
        self._num_workers = self._bundles
        return super().run_stages(*args)

    def _get_bundle_manager(self, stage: Any) -> Any:
        assert self._pool
        for handler in stage.worker_handlers:
            handler.worker = _PooledWorker(self._pool, stage, handler)
        return super()._get_bundle_manager(stage)


class _PooledWorker:
    """Takes the place of the in-process worker behind one of the runner's handlers."""

    def __init__(self, pool: WorkerPool, stage: Any, handler: Any) -> None:
        self._pool, self._stage, self._handler = pool, stage, handler

    def do_instruction(self, request: Any) -> Any:
        channel = self._handler.data_conn
        elements, channel.inverse()._inputs = channel.inverse()._inputs, []
        if not any(getattr(element, "data", None) or getattr(element, "timers", None) for element in elements):
            return beam_fn_api_pb2.InstructionResponse(instruction_id=request.instruction_id)
        descriptor = self._stage.process_bundle_descriptor
        response, channel._inputs = self._pool.run(descriptor, request, elements, self._handler.state)
        return response
