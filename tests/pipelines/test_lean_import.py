"""A local command imports less of Beam than a job in the tests' own process does."""

import subprocess
import sys

import pytest

from imaging_io import open_dataset
from tests.commands import run_command
from tests.dicom_files import write_series
from tests.object_stores import object_store, upload


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_local_command_still_reads_and_writes_a_bucket(scheme, tmp_path):
    write_series(tmp_path, 1)
    with object_store(scheme) as server:
        upload(tmp_path, scans := f"{server.root}/in")
        options = (f"--{name}={value}" for name, value in server.options.items())
        run_command("dicom", f"--input={scans}", f"--output={server.root}/out", "--workers=1", *options)
        assert len(open_dataset(f"{server.root}/out")) == 4


def test_pandas_is_imported_only_for_whoever_asks():
    code = """
import sys
from pipelines.cli.lean_import import lean_import
with lean_import():
    import apache_beam
import pyarrow as pa
table = pa.table({"a": [1, 2]})
assert not {"pandas", "pymongo"} & sys.modules.keys()
assert table.to_pandas()["a"].sum() == 3
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_dicom_command_leaves_requests_for_whoever_asks(tmp_path):
    write_series(tmp_path / "scans", 1)
    code = """
import sys
from pipelines.dicom import main
assert main() == 0 and "pydicom" in sys.modules and "requests" not in sys.modules
import requests
"""
    flags = [f"--input={tmp_path}/scans", f"--output={tmp_path}/out", "--workers=1"]
    result = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
