import os
import subprocess
import sys
from unittest import mock

import grpc
import psutil
import pytest
from apache_beam.portability.api import beam_fn_api_pb2, beam_fn_api_pb2_grpc

from pipelines.runners import callers, spark_pool
from tests.commands import ROOT, run_command
from tests.servers import listening

# When an executor hangs up, Beam's reading threads fail, at any time up to the worker's very last call.
HANG_UP = """
import logging, os, threading
import grpc
from apache_beam.runners.worker import sdk_worker
from pipelines.runners import spark_pool

class Harness:
    def __init__(self, *args, **kwargs):
        pass

    def run(self):
        logging.getLogger("transforms").warning("a word of our own")
        raise grpc.RpcError

def exit_after_a_thread_fails(status, leave=os._exit):
    reader = threading.Thread(target=Harness().run)
    reader.start()
    reader.join()
    leave(status)

sdk_worker.SdkHarness, os._exit = Harness, exit_after_a_thread_fails
spark_pool.work("nowhere", "1")
"""


def test_a_worker_leaves_without_a_traceback_when_its_executor_hangs_up():
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HANG_UP], cwd=ROOT, **pipes) as worker:
        printed = worker.stderr.read()
        assert worker.wait() == 0
    assert set(printed.splitlines()) == {"WARNING:transforms:a word of our own"}


ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says whose socket is calling")


@pytest.mark.parametrize(
    ("doorkeeper", "params", "refusal"),
    [
        (callers.holding_key("right"), {"key": "right"}, ""),
        (callers.holding_key("right"), {"key": "wröng"}, "another command"),
        (callers.holding_key("right"), {}, "another command"),
        pytest.param(callers.run_by(os.getuid()), {}, "", marks=ON_LINUX),
        pytest.param(callers.run_by(os.getuid() + 1), {}, f"called by user {os.getuid()}. Start it", marks=ON_LINUX),
    ],
)
def test_a_pool_is_on_loopback_and_starts_workers_only_for_its_own_caller(monkeypatch, doorkeeper, params, refusal):
    monkeypatch.setattr(spark_pool, "subprocess", processes := mock.Mock())
    server, address = spark_pool.start_pool(doorkeeper)
    port = int(address.rpartition(":")[2])
    try:
        assert listening(psutil.Process())[port] == "127.0.0.1"
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            reply = beam_fn_api_pb2_grpc.BeamFnExternalWorkerPoolStub(channel).StartWorker(
                beam_fn_api_pb2.StartWorkerRequest(params=params), timeout=60
            )
    finally:
        server.stop(0)
    assert refusal in reply.error
    assert processes.Popen.called == (not refusal) == (not reply.error)


@ON_LINUX
def test_a_caller_that_has_gone_is_nobody():
    assert "user None" in callers.run_by(os.getuid())(callers.Caller("ipv4:127.0.0.1:1", 2, {}))


def test_an_unknown_spark_user_is_named():
    assert "has no user no-such-account" in run_command("spark_workers", "--spark_user=no-such-account", expect=2)
