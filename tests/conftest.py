import gc
import importlib.util
import os
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest

# Before any cloud library loads: nothing may look for credentials or a metadata server beyond this machine.
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", TF_CPP_MIN_LOG_LEVEL="2", HF_HUB_OFFLINE="1")
for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
    os.environ[name] = "127.0.0.1:9"

# Many tests start a new Python, which would otherwise compile the project and its libraries each time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["OMP_NUM_THREADS"] = "1"  # each core has a process of tests, and idle BLAS and PyTorch threads spin
os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"  # as the commands set it
gc.set_threshold(50_000)  # importing and building graphs make many objects and little garbage

# The same examples in every run, and no verdict that depends on how busy the machine is.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")

FRAMEWORKS = ("tensorflow", "timm", "torch", "transformers")


def needs_frameworks(item):
    return bool(item.get_closest_marker("frameworks"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Skips what is marked `frameworks` unless they are installed. Where they are required, those tests fail."""
    items.sort(key=needs_frameworks)  # last, since every job forks, which is slow once they are loaded
    if not (os.environ.get("MICROTOME_REQUIRE_FRAMEWORKS") or all(map(importlib.util.find_spec, FRAMEWORKS))):
        for item in filter(needs_frameworks, items):
            item.add_marker(pytest.mark.skip(reason="needs PyTorch or TensorFlow: `make frameworks` adds them"))


@pytest.fixture(scope="session", autouse=True)
def warm_workers():
    """Loads once what each job's forked worker would load again."""
    import threadpoolctl

    from benchmarks.measure import COMPILED
    from transforms.output.report import page_template

    for codec in COMPILED:  # or inputs this small would go to the libraries
        codec.load()
    threadpoolctl.threadpool_info()  # it remembers where each library lies
    page_template()


current_test = SimpleNamespace(patches=False, earlier_threads=set())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    current_test.patches, current_test.earlier_threads = "monkeypatch" in item.fixturenames, set(threading.enumerate())


@pytest.fixture(scope="session", autouse=True)
def forking_for_patches():
    """Only forked workers have a test's patches. Neither its servers' threads nor earlier tests' may prevent that."""
    from pipelines.runners import processes

    is_quiet = processes.can_fork

    def can_fork():
        for _ in range(20):  # most are at work only for a moment
            if is_quiet():
                return True
            time.sleep(0.005)
        has_no_new_thread = current_test.earlier_threads.issuperset(threading.enumerate())
        return sys.platform == "linux" and (current_test.patches or has_no_new_thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "can_fork", can_fork)
        yield


@pytest.fixture(scope="session")
def sample_data():
    """The folder of real public files; tests that need it are skipped without it."""
    if not os.environ.get("MICROTOME_SAMPLE_DATA"):
        pytest.skip("MICROTOME_SAMPLE_DATA is not set")
    return Path(os.environ["MICROTOME_SAMPLE_DATA"]).resolve()
