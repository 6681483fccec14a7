"""One patient, scanned in every plane and stored every way round, must give one picture."""

import itertools

import numpy as np
import pydicom
import pytest
from scipy.spatial.transform import Rotation

from imaging_io import open_dataset
from pipelines import dicom
from tests.dicom_files import noise, write_dicom
from tests.jobs import run_job

SHAPE, SPACING, ORIGIN = (5, 12, 16), np.array([3, 1.5, 1]), np.array([-20, 7, 100])  # z, y, x; but ORIGIN is x, y, z
MARK, MARK_HU = (1, 4, 10), 3000
# Which of z, y and x the slices, rows and columns run along, and whether rows and columns run backward.
STORAGES = list(itertools.product(itertools.permutations(range(3)), (1, -1), (1, -1)))


def patient(number):
    """Foot to head, front to back, right to left."""
    body = noise(number, SHAPE, -50, 50)
    body[MARK] = MARK_HU
    return body


def scan(folder, number, rotation):
    axes, down, across = STORAGES[number]
    stored = patient(number).transpose(axes)[:, ::down, ::across]
    points = (np.moveaxis(np.indices(SHAPE), 0, -1) * SPACING)[..., ::-1] @ rotation.T + ORIGIN
    points = points.transpose(*axes, 3)[:, ::down, ::across]
    steps = np.array([points[0, 0, 1], points[0, 1, 0]]) - points[0, 0, 0]
    for at, pixels in enumerate(stored):
        write_dicom(
            folder / f"{number}-{at}",
            np.ascontiguousarray(pixels),
            SOPInstanceUID=f"1.3.{number}.{at}",
            SeriesInstanceUID=f"1.2.{number}",
            RescaleIntercept=0,
            PixelSpacing=list(SPACING[list(axes[1:])]),
            ImagePositionPatient=[f"{value:.5f}" for value in points[at, 0, 0]],
            ImageOrientationPatient=[f"{value:.7f}" for step in steps for value in step / np.linalg.norm(step)],
        )
        yield f"1.3.{number}.{at},{int(at == MARK[axes[0]])}"


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """The flags that read them, and where the mark lies."""
    folder = tmp_path_factory.mktemp("scans")
    rotation = Rotation.from_euler("xyz", (12, -7, 20), degrees=True).as_matrix()
    rows = [row for number in range(len(STORAGES)) for row in scan(folder / "in", number, rotation)]
    (folder / "labels.csv").write_text("\n".join(["SOPInstanceUID,marked", *rows]))
    return {"input": folder / "in", "labels_csv": folder / "labels.csv"}, rotation @ (MARK * SPACING)[::-1] + ORIGIN


def number_of(record):
    return int(record["series_uid"].rpartition(".")[2])


def mark_in(record):
    """Its patient coordinates, by the record's affine."""
    image = record["image"][..., 0]
    weights = np.where(image > 100, image, 0).reshape(-1, *image.shape[-2:])
    centre = [np.average(index, weights=weights) for index in np.indices(weights.shape)]
    return (record["affine"].reshape(4, 4) @ [*centre, 1])[:3]


def test_slices_and_their_neighbours_are_shown_as_radiologists_view_them(scans, tmp_path):
    flags, mark = scans
    records = run_job(dicom, tmp_path / "out", neighbors=1, **flags).records
    assert len(records) == 8 * sum(SHAPE)
    for record in records:
        body, normal = patient(number_of(record)), STORAGES[number_of(record)][0][0]
        # Coronal and sagittal slices have the head at the top. They run to the back, and to the right.
        views = [body, body[::-1].transpose(1, 0, 2), body[::-1, :, ::-1].transpose(2, 0, 1)][normal]
        shown = np.clip(record["slice_index"] + np.array([-1, 0, 1]), 0, len(views) - 1)
        assert np.array_equal(record["image"], views[shown].transpose(1, 2, 0))
        assert list(record["spacing"]) == list(np.delete(SPACING, normal))
        if record["marked"]:
            assert np.allclose(mark_in(record | {"image": record["image"][..., 1:]}), mark, atol=1e-3)


def test_volumes_of_any_plane_are_the_same_voxels(scans, tmp_path):
    flags, mark = scans
    records = run_job(dicom, tmp_path / "out", unit="volume", **flags).records
    assert len(records) == len(STORAGES)
    for record in records:
        axis = record["slice_axis"]
        assert np.array_equal(record["image"][..., 0], patient(number_of(record)))
        assert np.allclose(record["spacing"], SPACING, atol=1e-4) and np.allclose(mark_in(record), mark, atol=1e-3)
        assert axis == STORAGES[number_of(record)][0][0]
        assert list(record["marked"]) == [at == MARK[axis] for at in range(SHAPE[axis])]


@pytest.mark.parametrize(
    "flags",
    [
        {"size": "40x70"},
        {"size": "61x50", "aspect": "stretch", "orientation": "native"},
        {"spacing": 0.5, "size": "29x50"},
        {"spacing": 0.5, "size": "29x50", "unit": "volume"},
    ],
    ids=str,
)
def test_the_affine_is_true_after_a_resize_crop_or_pad(scans, tmp_path, flags):
    records = run_job(dicom, tmp_path / "out", **scans[0], **flags).records
    marked = [record for record in records if np.any(record["marked"])]
    assert len(marked) == len(STORAGES)
    for record in marked:
        assert np.allclose(mark_in(record), scans[1], atol=0.1)
        if "depth" in record:
            brightest = np.unravel_index(record["image"].argmax(), record["image"].shape)
            assert len(record["marked"]) == record["image"].shape[record["slice_axis"]]
            assert record["marked"][brightest[record["slice_axis"]]] == 1


def test_the_rsna_preset_keeps_what_is_stored(scans, tmp_path):
    flags = {"preset": "rsna", "size": "native", "window": "none", "channels": 1}
    output = run_job(dicom, tmp_path / "out", input=scans[0]["input"], **flags)
    dataset = open_dataset(str(output.folder))
    assert output.manifest["settings"]["orientation"] == "native"
    for source, record in zip(dataset.index["source"].to_pylist(), dataset, strict=True):
        assert np.array_equal(record["image"][..., 0], pydicom.dcmread(source).pixel_array)
