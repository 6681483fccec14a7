"""A server that starts Python workers for the Spark executors of one host.

Beam's own pool serves anyone on any interface, starts whichever `python` is on the PATH, mixes up the workers of
two executors on one host, and prints a page of tracebacks for each worker when a job ends well.
"""

import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress
from typing import Any

import grpc
from apache_beam.portability.api import beam_fn_api_pb2, beam_fn_api_pb2_grpc

from pipelines.runners.callers import LOOPBACK, Caller, Doorkeeper


class _Pool(beam_fn_api_pb2_grpc.BeamFnExternalWorkerPoolServicer):
    def __init__(self, doorkeeper: Doorkeeper) -> None:
        self.doorkeeper, self.port = doorkeeper, 0

    def StartWorker(self, request: Any, context: Any) -> Any:
        if refusal := self.doorkeeper(Caller(context.peer(), self.port, request.params)):
            # In the form of a worker's own error, which the job's launcher shows in one line.
            return beam_fn_api_pb2.StartWorkerResponse(error=f"\nimaging_io.errors.JobError: {refusal}")
        code = "import sys; from pipelines.runners.spark_pool import work; work(*sys.argv[1:])"
        worker = subprocess.Popen(
            [sys.executable, "-c", code, request.control_endpoint.url, request.worker_id],
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,  # held open for as long as the pool lives
            start_new_session=True,  # Ctrl-C is for the pool
        )
        threading.Thread(target=worker.wait, daemon=True).start()
        return beam_fn_api_pb2.StartWorkerResponse()

    def StopWorker(self, request: Any, _: Any) -> Any:
        return beam_fn_api_pb2.StopWorkerResponse()  # a worker leaves when its executor hangs up


def start_pool(doorkeeper: Doorkeeper, port: int = 0) -> tuple[Any, str]:
    """Returns the server, which stops once nothing refers to it, and its address on loopback."""
    server = grpc.server(ThreadPoolExecutor(), options=[("grpc.so_reuseport", 0)])
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(pool := _Pool(doorkeeper), server)
    pool.port = server.add_insecure_port(f"{LOOPBACK}:{port}")
    server.start()
    return server, f"localhost:{pool.port}"


def work(control_address: str, worker_id: str) -> None:
    """Runs bundles until the executor hangs up or the pool is gone. Their errors reach the job through Beam."""
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    threading.Thread(target=_exit_with_pool, daemon=True).start()
    logging.getLogger("apache_beam.runners.worker").setLevel(logging.CRITICAL)
    logging.getLogger("apache_beam.runners.common").disabled = True
    logging.basicConfig()  # our own warnings keep the real stderr
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
        with suppress(grpc.RpcError):
            SdkHarness(control_address, worker_id=worker_id).run()
        # Before stderr is back, since Beam's threads are still failing. A unit in hand is now another worker's.
        os._exit(0)


def _exit_with_pool() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
