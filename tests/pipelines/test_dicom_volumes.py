import numpy as np
import pytest

from pipelines import dicom
from tests.dicom_files import noise, write_dicom, write_series
from tests.jobs import run_job

CENTRE, RADII = np.array([3.0, -2.0, 21.0]), np.array([16.0, 11.0, 13.0])


def distance_out(points):
    """Roughly the mm by which points lie outside an ellipsoid."""
    return (np.linalg.norm((points - CENTRE) / RADII, axis=-1) - 1) * RADII.min()


def scan_phantom(folder, tilt, table_positions):
    across, down = np.array([1.0, 0, 0]), np.array([0, np.cos(tilt), -np.sin(tilt)])
    rows, columns = np.indices((64, 48))[..., None]
    for number, z in enumerate(table_positions):
        corner = np.array([-22, -26, z])
        inside = (0.5 - distance_out(corner + rows * 0.8 * down + columns * 1.1 * across) / 4).clip(0, 1)
        geometry = {
            "ImagePositionPatient": [f"{value:.4f}" for value in corner],
            "ImageOrientationPatient": [f"{value:.6f}" for value in (*across, *down)],
            "PixelSpacing": [0.8, 1.1],
        }
        write_dicom(
            folder / f"{number * 7 % 100}", np.rint(inside * 1024).astype("i2"), GantryDetectorTilt=0, **geometry
        )


@pytest.mark.parametrize("flags", [{}, {"spacing": "1,1.25,1", "size": "70x40", "interpolation": "cubic"}])
def test_a_phantom_scanned_tilted_and_unevenly_comes_back_undistorted(tmp_path, flags):
    positions = [*np.arange(8, 26, 1.0), *np.arange(26, 56, 2.5)]
    scan_phantom(tmp_path / "in", np.radians(25), positions[:10] + positions[11:])
    output = run_job(dicom, tmp_path / "out", input=tmp_path / "in", unit="volume", **flags)
    (record,) = output.records
    volume, affine = record["image"][..., 0], record["affine"].reshape(4, 4)
    assert np.allclose(affine[:3, :3].T @ affine[:3, :3], np.diag(record["spacing"] ** 2), atol=1e-4)
    points = np.moveaxis(np.indices(volume.shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]
    inside = volume > -512
    assert np.abs(distance_out(points)[inside != (distance_out(points) < 0)]).max(initial=0) < 0.4
    assert np.allclose(points[inside].mean(axis=0), CENTRE, atol=0.15)
    assert inside.sum() * record["spacing"].prod() == pytest.approx(4 / 3 * np.pi * RADII.prod(), rel=0.02)
    assert volume.min() == volume[0, 0, 0] == volume[-1, -1, -1] == -1024
    assert {row["status"] for row in output.sources.values()} == {"ok"}
    assert "Gantry tilt of 25.0 degrees" in output.sources["0"]["warning"]


def test_native_volumes_their_labels_and_a_broken_slice(tmp_path):
    write_series(tmp_path / "in", 1)
    broken = write_series(tmp_path / "in", 2, slices=5)[2]
    whole = broken.read_bytes()
    broken.write_bytes(whole[:-9])
    write_series(tmp_path / "in", 3, slices=1)
    write_series(tmp_path / "in", 4, ImagePositionPatient=None)
    write_series(tmp_path / "in", 5, slices=2)
    write_dicom(tmp_path / "in" / "far", noise(), z=1e6, SOPInstanceUID="1.3.5.2", **ids(5))
    rows = [f"1.3.{series}.{n},{n},{n / 2 if n else ''}" for series in range(1, 6) for n in range(5)]
    (tmp_path / "labels.csv").write_text("\n".join(["SOPInstanceUID,grade,score", *rows]))
    flags = {"input": tmp_path / "in", "labels_csv": tmp_path / "labels.csv", "unit": "volume"}
    output = run_job(dicom, tmp_path / "out", 3, **flags)

    even, bridged = output.records
    assert np.array_equal(even["image"][..., 0], [noise(100 + n) - 1024 for n in range(4)])
    assert even["affine"].reshape(4, 4).tolist() == [[0, 0, 1, 0], [0, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 1]]
    np.testing.assert_equal([even["depth"], even["grade"], even["score"]], [4, [0, 1, 2, 3], [np.nan, 0.5, 1, 1.5]])
    assert np.array_equal(bridged["image"][2, ..., 0], np.rint((noise(201) + noise(203)) / 2 - 1024))
    assert np.array_equal(bridged["image"][3, ..., 0], noise(203) - 1024)
    assert bridged["grade"].tolist() == [0, 1, 1, 3, 4]
    assert [output.sources[f"1-{n}.dcm"]["records"] for n in range(4)] == ["1", "0", "0", "0"]
    assert "without 1 unreadable slice" in output.sources["2-0.dcm"]["warning"]
    reasons = [output.verdicts[name][1] for name in ("1-3.dcm", "2-2.dcm", "3-0.dcm", "4-0.dcm", "far")]
    assert reasons == ["", "truncated", "not_a_volume", "no_geometry", "too_large"]

    broken.write_bytes(whole)
    partly = run_job(dicom, tmp_path / "out", 3, mode="append", exclude="2-4.dcm", **flags)
    assert partly.verdicts["2-2.dcm"] == ("failed", "series_in_dataset")
    np.testing.assert_equal(partly.records, [even, bridged])
    appended = run_job(dicom, tmp_path / "out", 3, mode="append", **flags)
    assert appended.verdicts["2-2.dcm"] == ("ok", "") and not appended.sources["2-0.dcm"].get("warning")
    np.testing.assert_equal(appended.records, run_job(dicom, tmp_path / "fresh", 3, **flags).records)
    assert np.array_equal(appended.records[1]["image"][2, ..., 0], noise(202) - 1024)


def ids(number):
    return {
        "StudyInstanceUID": f"1.2.{number}",
        "SeriesInstanceUID": f"1.2.{number}.1",
        "PatientID": f"SECRET-{number}",
    }


def test_a_windowed_volume_with_a_label_for_its_patient(tmp_path):
    write_series(tmp_path / "in", 1)
    (tmp_path / "labels.csv").write_text("patient,outcome\nSECRET-1,good\n")
    flags = {"labels_csv": tmp_path / "labels.csv", "window": "pe,bone", "dtype": "float16", "format": "parquet"}
    (record,) = run_job(dicom, tmp_path / "out", input=tmp_path / "in", unit="volume", **flags).records
    hounsfield = np.array([noise(100 + n) - 1024 for n in range(4)])
    expected = np.stack([np.interp(hounsfield, ends, (0, 1)) for ends in ((-250, 450), (-500, 1300))], axis=-1)
    assert record["outcome"] == "good" and record["image"].dtype == np.float16
    assert np.allclose(record["image"], expected, atol=1e-3)
