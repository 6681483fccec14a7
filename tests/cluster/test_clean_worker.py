"""What Dataflow stages is all that a worker needs. Installs from PyPI."""

import json
import os
import subprocess
import sys
import venv

from imaging_io import storage
from tests.cohorts import Series, Slides
from tests.commands import run_command
from tests.dataflow import fake_dataflow
from tests.object_stores import upload

UNPICKLE = """
import json, sys
import boto3  # for s3:// paths; Beam's image, like this environment, starts without it
from apache_beam.internal import pickler
from apache_beam.portability.api import beam_runner_api_pb2 as api

pipeline = api.Pipeline.FromString(open(sys.argv[1], "rb").read())
specs = [transform.spec for transform in pipeline.components.transforms.values()]
functions = [api.ParDoPayload.FromString(spec.payload).do_fn for spec in specs if spec.urn.endswith(":pardo:v1")]
loaded = [pickler.loads(function.payload) for function in functions if "pickled" in function.urn]
print(json.dumps([len(loaded), sys.modules["transforms.output.write"].__file__]))
"""


def download(bucket, suffix, folder):
    """The newest staged file of that kind."""
    staged = [file for file in storage.walk(f"{bucket}/staging") if file.path.endswith(suffix)]
    path = max(staged, key=lambda file: file.modified).path
    folder.mkdir(exist_ok=True)
    (copy := folder / os.path.basename(path)).write_bytes(storage.read_bytes(path))
    return copy


def test_the_staged_package_installs_unpickles_and_ships_itself(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = tmp_path / "worker" / "bin" / "python"
    venv.create(tmp_path / "worker", symlinks=True)
    with fake_dataflow() as (flags, bucket, submitted):
        for kind in (Slides, Series):
            (tmp_path / kind.name).mkdir()
            upload(kind(tmp_path / kind.name).add(1).scans, f"{bucket}/{kind.name}")

        def paths(name):
            return [f"--input={bucket}/{name}", f"--output={bucket}/{name}-out"]

        def check_unpickles():
            command = [python, "-c", UNPICKLE, download(bucket, "pipeline.pb", tmp_path)]
            count, module = json.loads(subprocess.check_output(command, cwd=tmp_path))
            assert count > 10 and module.startswith(str(tmp_path / "worker"))

        run_command("wsi", *paths("wsi"), *flags, "--no_wait_until_finish")
        assert len(submitted) == 1
        wheel = download(bucket, ".whl", tmp_path / "first")
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", f"--python={python}"]
        subprocess.run([*install, wheel, "apache-beam[gcp]"], check=True, cwd=tmp_path)
        check_unpickles()

        # With no checkout in sight, and by the file's path, as a Flex Template launcher starts it.
        (script,) = (tmp_path / "worker").glob("lib/*/site-packages/pipelines/dicom.py")
        template = f"--template_location={bucket}/job"
        subprocess.run([python, script, *paths("dicom"), *flags, template], check=True, cwd=tmp_path)
        assert storage.stat(f"{bucket}/job")
        subprocess.run([*install, "--reinstall", "--no-deps", download(bucket, ".whl", tmp_path / "again")], check=True)
        check_unpickles()
