import subprocess
import sys

from tests.commands import ROOT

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
