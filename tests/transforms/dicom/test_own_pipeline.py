import apache_beam as beam
import numpy as np

from imaging_io import open_dataset
from pipelines.local_runner import LocalRunner
from tests.dicom_files import noise, write_series
from transforms import DicomSettings, HounsfieldRescale, MapSamples, ReadDicom, Resize, Window, WriteTFRecord
from transforms.core import step
from transforms.core.batch import BATCH_BYTES


def test_a_pipeline_of_ones_own_keeps_batches_small_and_never_shuffles_pixels(tmp_path, monkeypatch):
    def refuse(self, batch):
        raise AssertionError("pixels crossed a shuffle")

    def check_size(batch):
        assert 0 < sum(sample.image.size * 4 for sample in batch.samples) <= BATCH_BYTES
        return batch

    monkeypatch.setattr(step._BatchCoder, "encode", refuse)
    files = write_series(tmp_path / "in", 0, slices=5, shape=(2048, 2048))
    settings = DicomSettings(input=tmp_path / "in", output=tmp_path / "out", size="4x8")
    with beam.Pipeline(LocalRunner(1)) as pipeline:
        (
            pipeline
            | beam.Create(list(map(str, files)))
            | ReadDicom(settings)
            | beam.Map(check_size)
            | HounsfieldRescale(settings)
            | MapSamples(lambda sample: sample.image[:4, :8])
            | Resize(settings)
            | Window(settings)
            | WriteTFRecord(settings)
        )
    images = [record["image"][..., 0] for record in open_dataset(str(tmp_path / "out"))]
    assert np.array_equal(images, [noise(n, (2048, 2048))[:4, :8] - 1024 for n in range(5)])
    assert all(record["affine"] is None for record in open_dataset(str(tmp_path / "out")))  # the crop made it untrue
