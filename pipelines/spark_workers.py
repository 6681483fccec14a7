"""Starts Python workers for this host's Spark executors. Run it on every host of a cluster that has no Docker."""

# Beam's own pool listens on every interface, starts whichever `python` is on the PATH, mixes up the workers of
# two executors on one host, and prints a page of tracebacks for each worker when a job ends well.

import argparse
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

from pipelines.runners.streams import tolerating_closed_output

DEFAULT_PORT = 50000


class _Pool(beam_fn_api_pb2_grpc.BeamFnExternalWorkerPoolServicer):
    def StartWorker(self, request: Any, _: Any) -> Any:
        code = "import sys, pipelines.spark_workers as workers; workers.work(*sys.argv[1:])"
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


def start_pool(port: int = 0) -> tuple[Any, str]:
    """Returns the server, which stops once nothing refers to it, and its address on loopback."""
    server = grpc.server(ThreadPoolExecutor(), options=[("grpc.so_reuseport", 0)])
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(_Pool(), server)
    port = server.add_insecure_port(f"localhost:{port}")
    server.start()
    return server, f"localhost:{port}"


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


@tolerating_closed_output()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pipelines.spark_workers", description=__doc__)
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help=f"on loopback (default: {DEFAULT_PORT})")
    port = parser.parse_args().port
    try:
        server, address = start_pool(port)
    except RuntimeError:
        parser.error(f"cannot listen on port {port}. Stop the pool that is running, or give another --port.")
    print(f"Ready for jobs with --environment_type=EXTERNAL --environment_config={address}", flush=True)
    with suppress(KeyboardInterrupt):
        server.wait_for_termination()
    return 0


if __name__ == "__main__":
    sys.exit(main())
