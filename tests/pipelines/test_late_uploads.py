"""A unit's files reach the bucket after the unit has passed, so the last of a bundle are the easiest to lose."""

import time
from dataclasses import replace

import apache_beam as beam
import numpy as np
import pytest

import pipelines
from imaging_io import open_dataset, storage
from imaging_io.errors import StorageError
from imaging_io.storage import direct
from pipelines import dicom
from pipelines.cli.beam_options import beam_options
from pipelines.local_runner import LocalRunner
from tests.dicom_files import write_series
from tests.object_stores import object_store
from transforms import DicomSettings, HounsfieldRescale, MapSamples, ReadDicom, Resize, Window, WriteDataset
from transforms.core.batch import Batch, Outcome
from transforms.core.job_settings import DatasetSettings
from transforms.core.receipts import Receipt, receipt_folder
from transforms.core.run import Run
from transforms.core.step import Holder, Step
from transforms.output import write


class HoldAll(Holder):
    """As Embed does with a bundle's last units."""

    def __init__(self):
        self.held = []

    def __call__(self, number):
        self.held.append(Batch((Outcome(f"source {number}"),), unit=f"unit {number}", split="train"))
        return ()

    def release(self):
        held, self.held = self.held, []
        return held


def write_with_shard(run, batch, *more, write_unit=write.write_unit):
    storage.write_bytes(run.path("train", batch.outcomes[0].source[-1]), b"shard")
    return write_unit(run, batch, *more)


@pytest.mark.parametrize("failing", [0, 2])
def test_a_failed_upload_fails_the_job_and_leaves_no_receipt(monkeypatch, failing):
    monkeypatch.setattr(write, "write_unit", write_with_shard)
    with object_store("s3") as server:
        server.proxy.next_fault = lambda _, path: 400 if path.endswith(f"/train/{failing}") else None
        settings = DatasetSettings(input="none", output=f"{server.root}/out")
        pipeline = beam.Pipeline(LocalRunner(1), beam_options(server.flags))
        units = pipeline | beam.Create(range(3), reshuffle=False) | Step(None, HoldAll(), yields=Batch)
        units | write.WriteShards(settings)
        with pytest.raises(StorageError, match=f"Cannot write .*/train/{failing}"):
            pipeline.run()
        run = Run.of(pipeline, settings)
        others = [str(number) for number in range(3) if number != failing]
        assert sorted(file.path[-1] for file in storage.walk(run.path("train"))) == others
        receipts = (Receipt.parse(storage.read_bytes(file.path)) for file in storage.walk(receipt_folder(run)))
        assert sorted(receipt.outcomes[0].source[-1] for receipt in receipts) == others


def test_a_job_that_could_not_store_a_card_makes_it_when_resumed(tmp_path):
    write_series(tmp_path, 1)
    with object_store("s3") as server:
        flags = [f"--input={tmp_path}", f"--output={server.root}/out", "--workers=1", *server.flags]
        server.proxy.next_fault = lambda method, path: 400 if method == "PUT" and "/previews/" in path else None
        assert dicom.main(flags) == 1
        del server.proxy.next_fault
        assert dicom.main(flags) == 0
        assert storage.read_bytes(f"{server.root}/out/report.html").count(b"<article") == 1


@pytest.mark.parametrize("is_plain_beam", [False, True])
def test_a_step_may_refill_its_buffer_before_the_last_shard_has_gone(tmp_path, monkeypatch, is_plain_beam):
    def numbered(sample):
        buffer.fill(int(sample.features["series_uid"].split(".")[2]))
        return sample.with_image(buffer)

    def build(pipeline, settings):
        batches = pipeline | ReadDicom(settings) | HounsfieldRescale(settings) | Resize(settings) | Window(settings)
        plain = beam.Map(lambda batch: replace(batch, samples=tuple(map(numbered, batch.samples))))
        batches | (plain if is_plain_beam else MapSamples(numbered)) | WriteDataset(settings)

    buffer, send = np.empty((224, 224, 1), np.float32), direct.write
    monkeypatch.setattr(direct, "write", lambda path, data: time.sleep(0.3 * ("/train/" in path)) or send(path, data))
    for number in (1, 2, 3):
        write_series(tmp_path, number, slices=1)
    with object_store("s3") as server:
        settings = DicomSettings(input=tmp_path, output=f"{server.root}/out", workers=1)
        assert pipelines.run(build, settings, server.flags) == 0
        found = {record["series_uid"]: record["image"].mean() for record in open_dataset(settings.output)}
    assert found == {"1.2.1.1": 1, "1.2.2.1": 2, "1.2.3.1": 3}
