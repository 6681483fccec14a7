"""An append to a DICOM series gives the records of a fresh run."""

import numpy as np
import pytest
from pydicom import uid

from pipelines import dicom
from tests.dicom_files import item, noise, write_dicom, write_series
from tests.jobs import run_job


def write_enhanced(path, heights, spacings):
    groups = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])],
            PixelMeasuresSequence=[item(PixelSpacing=[spacing, spacing])],
        )
        for z, spacing in zip(heights, spacings, strict=True)
    ]
    pixels = noise(heights[0], (len(groups), 8, 8))
    write_dicom(path, pixels, SOPClassUID=uid.EnhancedCTImageStorage, PerFrameFunctionalGroupsSequence=groups)


def append_as_fresh(folder, **flags):
    appended = run_job(dicom, folder / "out", mode="append", **flags)
    fresh = run_job(dicom, folder / "fresh", mode="overwrite", **flags)
    assert appended.verdicts == fresh.verdicts
    np.testing.assert_equal(*(sorted(one.records, key=lambda record: record["id"]) for one in (appended, fresh)))
    return appended.records


def test_thinned_frames_do_not_come_back(tmp_path):
    (tmp_path / "l.csv").write_text("StudyInstanceUID,y\n1.2.1,0")
    flags = {"input": tmp_path / "in", "labels_csv": tmp_path / "l.csv", "keep_fraction": "y:0=0.5"}
    write_enhanced(tmp_path / "in" / "upper", range(10, 22), [1] * 12)
    assert 0 < len(run_job(dicom, tmp_path / "out", **flags).records) < 12
    write_enhanced(tmp_path / "in" / "lower", range(4), [1] * 4)
    append_as_fresh(tmp_path, **flags)


def test_a_file_with_two_volumes_and_a_lone_frame(tmp_path):
    flags = {"input": tmp_path / "in", "unit": "volume"}
    write_enhanced(tmp_path / "in" / "a", [0, 1, 0, 1, 0], [1, 1, 2, 2, 3])
    run_job(dicom, tmp_path / "out", **flags)
    write_enhanced(tmp_path / "in" / "b", [2, 3], [1, 1])
    assert sorted(record["depth"] for record in append_as_fresh(tmp_path, **flags)) == [2, 4]


@pytest.mark.parametrize("kept_bytes", [200, -9], ids=["header", "pixels"])
def test_a_mended_slice_without_a_label_is_still_a_neighbour(tmp_path, kept_bytes):
    broken = write_series(tmp_path / "in", 1, 3)[1]
    whole = broken.read_bytes()
    broken.write_bytes(whole[:kept_bytes])
    (tmp_path / "l.csv").write_text("SOPInstanceUID,y\n1.3.1.0,0\n1.3.1.2,1")
    flags = {"input": tmp_path / "in", "labels_csv": tmp_path / "l.csv", "unlabelled": "skip", "neighbors": 1}
    run_job(dicom, tmp_path / "out", max_failed=1, **flags)
    broken.write_bytes(whole)
    append_as_fresh(tmp_path, **flags)


def test_a_file_that_would_break_up_a_stored_volume_fails(tmp_path):
    flags = {"input": tmp_path / "in", "unit": "volume"}
    write_dicom(tmp_path / "in" / "b", noise(1), z=0, AcquisitionNumber=2)
    write_dicom(tmp_path / "in" / "c", noise(2), z=1, AcquisitionNumber=1)
    before = run_job(dicom, tmp_path / "out", **flags).records
    write_dicom(tmp_path / "in" / "a", noise(0), z=0, AcquisitionNumber=1)
    after = run_job(dicom, tmp_path / "out", 3, mode="append", **flags)
    assert after.verdicts["a"] == ("failed", "series_in_dataset")
    np.testing.assert_equal(after.records, before)


def test_patients_who_share_their_uids_have_ids_of_their_own(tmp_path):
    flags, uids = {"input": tmp_path / "in", "unit": "volume"}, {"StudyInstanceUID": "1", "SeriesInstanceUID": "1.1"}
    for number in (1, 2):
        write_series(tmp_path / "in", number, 2, **uids)
    run_job(dicom, tmp_path / "out", **flags)
    write_series(tmp_path / "in", 3, 2, **uids)
    assert len({record["id"] for record in append_as_fresh(tmp_path, **flags)}) == 3
