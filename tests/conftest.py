import importlib.util
import os
from pathlib import Path

import hypothesis
import pytest

# Before any cloud library loads: nothing may look for credentials or a metadata server beyond this machine.
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", TF_CPP_MIN_LOG_LEVEL="2", HF_HUB_OFFLINE="1")
for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
    os.environ[name] = "127.0.0.1:9"

# The same examples in every run, and no verdict that depends on how busy the machine is.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")

FRAMEWORKS = ("tensorflow", "timm", "torch", "transformers")


def pytest_collection_modifyitems(items):
    """Skips what is marked `frameworks` unless they are installed. Where they are required, those tests fail."""
    if os.environ.get("MICROTOME_REQUIRE_FRAMEWORKS") or all(map(importlib.util.find_spec, FRAMEWORKS)):
        return
    for item in items:
        if item.get_closest_marker("frameworks"):
            item.add_marker(pytest.mark.skip(reason="needs PyTorch or TensorFlow: `make frameworks` adds them"))


@pytest.fixture(scope="session")
def sample_data():
    """The folder of real public files; tests that need it are skipped without it."""
    if not os.environ.get("MICROTOME_SAMPLE_DATA"):
        pytest.skip("MICROTOME_SAMPLE_DATA is not set")
    return Path(os.environ["MICROTOME_SAMPLE_DATA"]).resolve()
