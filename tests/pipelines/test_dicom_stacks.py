"""Series that are not one clean run of slices."""

import numpy as np
import pytest
from pydicom import uid

from pipelines import dicom
from tests.dicom_files import noise, write_dicom, write_series
from tests.jobs import run_job


def body(number, slices):
    return np.array([noise(100 * number + n) - 1024 for n in slices])


def volumes(output):
    return {(int(record["series_uid"].split(".")[2]), record["stack"]): record for record in output.records}


def write_slices(folder, number, heights, pixels=None, **each):
    """Each keyword has a value for each slice."""
    for n, z in enumerate(heights):
        own = {"InstanceNumber": n + 1} | {keyword: values[n] for keyword, values in each.items()}
        seed = 100 * number + (pixels[n] if pixels else n)
        write_dicom(folder / f"{number}-{n}", noise(seed), z=z, SeriesInstanceUID=f"1.2.{number}.1", **own)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks") / "in"
    write_slices(folder, 1, [0, 2, 4, 4, 6, 8], pixels=[0, 1, 2, 2, 3, 4])
    write_slices(folder, 2, [0, 4, 8, 2, 6, 10], AcquisitionNumber=[1, 1, 1, 2, 2, 2])
    write_slices(folder, 3, [0, 2, 4, 12, 14, 16])
    write_slices(folder, 4, [0, 2, 4, 10, 12, 14])
    write_series(folder, 5, SOPClassUID=uid.SecondaryCaptureImageStorage)
    block = (body(6, range(4)) + 1024).astype("i2")
    write_dicom(folder / "cone beam", block, z=10, SeriesInstanceUID="1.2.6.1", SpacingBetweenSlices=-0.5)
    write_slices(folder, 7, [round(0.05 + 0.625 * n, 1) for n in range(12)])
    write_slices(folder, 8, [round(0.05 + 0.625 * n, 1) for n in range(12) if n != 5])
    write_slices(folder, 9, [0] * 3, AcquisitionTime=["101500", "101502", "101504"])
    for path in write_series(folder, 10, slices=9)[3:6]:
        path.write_bytes(path.read_bytes()[:-9])
    return run_job(dicom, folder.parent / "out", 3, input=folder, unit="volume")


def test_a_slice_that_was_sent_again_is_a_copy(output):
    assert np.array_equal(volumes(output)[1, 0]["image"][..., 0], body(1, range(5)))
    assert output.verdicts["1-3"] == ("skipped", "duplicate") and (1, 1) not in volumes(output)


def test_interleaved_passes_are_two_volumes(output):
    for stack, slices in enumerate((range(3), range(3, 6))):
        assert np.array_equal(volumes(output)[2, stack]["image"][..., 0], body(2, slices))


def test_a_short_gap_is_filled_and_counted_and_a_long_one_fails(output):
    bridged = volumes(output)[4, 0]
    assert (bridged["depth"], bridged["filled_planes"], volumes(output)[1, 0]["filled_planes"]) == (8, 2, 0)
    assert output.verdicts["3-0"] == output.verdicts["10-0.dcm"] == ("failed", "missing_slices")
    assert "--max_missing=3" in output.sources["3-0"]["detail"]
    assert not {(3, 0), (10, 0)} & volumes(output).keys()


def test_secondary_captures_and_classic_multi_frame_files_are_volumes(output):
    assert np.array_equal(volumes(output)[5, 0]["image"][..., 0], body(5, range(4)))
    cone_beam = volumes(output)[6, 0]
    assert np.array_equal(cone_beam["image"][..., 0], body(6, [3, 2, 1, 0]))
    assert list(cone_beam["affine"][8:12]) == [0.5, 0, 0, 8.5]


def test_rounded_positions_keep_their_voxels(output):
    assert np.array_equal(volumes(output)[7, 0]["image"][..., 0], body(7, range(12)))
    assert np.array_equal(np.delete(volumes(output)[8, 0]["image"][..., 0], 5, axis=0), body(8, range(11)))


def test_one_place_scanned_again_and_again_is_bolus_tracking(output):
    assert {output.verdicts[f"9-{n}"] for n in range(3)} == {("skipped", "bolus_tracking")}


def test_a_long_gap_is_bridged_only_on_request(tmp_path):
    write_slices(tmp_path / "in", 0, [0, 2, 4, 12, 14, 16])
    (volume,) = run_job(dicom, tmp_path / "filled", input=tmp_path / "in", unit="volume", max_missing=3).records
    assert (volume["depth"], volume["filled_planes"]) == (9, 3)
    slices = run_job(dicom, tmp_path / "slices", input=tmp_path / "in", neighbors=1).records
    for at, shown in ((2, [1, 2, 2]), (3, [3, 3, 4])):
        assert np.array_equal(slices[at]["image"].transpose(2, 0, 1), body(0, shown))


def test_a_coarse_plane_takes_the_highest_label_of_its_slices(tmp_path):
    rows = ["SOPInstanceUID,bleed,size"]
    for positive in range(8):  # slices at 0 to 14 mm, and planes at 0, 5 and 10
        write_series(tmp_path / "in", positive, slices=8)
        rows += [f"1.3.{positive}.{n},{'1,2.5' if n == positive else '0,'}" for n in range(8)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    flags = {"labels_csv": tmp_path / "labels.csv", "unit": "volume", "spacing": "5,1,1"}
    found = volumes(run_job(dicom, tmp_path / "out", input=tmp_path / "in", **flags))
    for positive, plane in enumerate([0, 0, 1, 1, 2, 2, 2, 2]):
        assert list(found[positive, 0]["bleed"]) == [at == plane for at in range(3)]
        np.testing.assert_equal(found[positive, 0]["size"], np.where(np.arange(3) == plane, 2.5, np.nan))
