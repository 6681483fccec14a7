import apache_beam as beam
import pyarrow as pa

from imaging_io import guard
from pipelines.local_runner import LocalRunner
from transforms.core.job_settings import DatasetSettings
from transforms.core.receipts import Receipt, is_written
from transforms.core.run import Run


def test_a_worker_that_began_without_receipts_asks_only_in_a_bundle_that_runs_again(tmp_path, monkeypatch):
    run = Run.of(beam.Pipeline(LocalRunner(1)), DatasetSettings(input="none", output=tmp_path))
    monkeypatch.setattr(guard, "_watch", None)  # restored afterwards
    guard.watch({}, None)
    assert not is_written(run, "unit")
    Receipt([], {}, "train", [], {}, pa.table({})).write(run, run.branches()[0].unit_name("unit"))
    assert not is_written(run, "unit")
    guard.watch({}, print)
    assert is_written(run, "unit")
