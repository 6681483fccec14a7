"""Resize moves every array by the image's own grid."""

import apache_beam as beam
import numpy as np
import pytest
from scipy import ndimage

from imaging_io import open_dataset
from pipelines.local_runner import LocalRunner
from tests.dicom_files import write_dicom
from transforms import (
    DicomSettings,
    HounsfieldRescale,
    ListInputs,
    MapSamples,
    ReadDicom,
    Resize,
    Window,
    WriteTFRecord,
)

AXIAL, CORONAL = [1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, -1]
VOLUME = np.zeros((12, 40, 30), np.int16)
VOLUME[2:8, 6:20, 4:14], VOLUME[5:11, 20:34, 14:27] = 1000, 3000


def annotate(sample):
    return (
        sample.with_array("mask", (sample.image + 1024) // 1000, classes=["air", "water", "unused", "bone"])
        .with_array("again", sample.image)
        .with_array("embedding", [1, 2, 3])
    )


@pytest.mark.parametrize(
    ("orientation", "tilt", "flags"),
    [
        (AXIAL, 0, {"size": "64x100"}),
        (AXIAL, 0, {"spacing": 0.7, "size": 48}),
        (AXIAL, 0.4, {"unit": "volume", "spacing": 0.7}),
        (CORONAL, 0, {"unit": "volume", "spacing": 0.8, "size": "24x50"}),
    ],
)
def test_labels_are_those_under_each_pixel_and_intensities_follow_the_image(tmp_path, orientation, tilt, flags):
    across, down = np.reshape(orientation, (2, 3))
    step = 2 * np.cross(across, down) + tilt * down
    for number, plane in enumerate(VOLUME):
        position = (number * step).tolist()
        write_dicom(
            tmp_path / "in" / f"{number}", plane, ImageOrientationPatient=orientation, ImagePositionPatient=position
        )
    settings = DicomSettings(input=tmp_path / "in", output=tmp_path / "out", dtype="float32", **flags)
    with beam.Pipeline(LocalRunner(1)) as pipeline:
        scans = pipeline | ListInputs(settings) | ReadDicom(settings) | HounsfieldRescale(settings)
        scans | MapSamples(annotate) | Resize(settings) | Window(settings) | WriteTFRecord(settings)
    seen = set()
    for record in open_dataset(tmp_path / "out"):
        mask = record["mask"].reshape(-1, *record["mask"].shape[-3:-1])
        affine, index = record["affine"].reshape(4, 4), np.indices(mask.shape).reshape(3, -1)
        source = np.linalg.solve(np.column_stack([step, down, across]), affine[:3, :3] @ index + affine[:3, 3:])
        source[1] += (source[0] - np.rint(source[0])) * tilt  # the nearest slice lies that much aside
        is_clear = (np.abs(source % 1 - 0.5) > 1e-3).all(axis=0)
        expected = ndimage.map_coordinates(VOLUME // 1000, source, order=0, mode="grid-constant")
        np.testing.assert_equal(mask.ravel()[is_clear], expected[is_clear])
        np.testing.assert_equal(record["again"], record["image"])
        assert record["embedding"].tolist() == [1, 2, 3]
        seen |= set(mask.ravel().tolist())
    assert seen == {0, 1, 3}
