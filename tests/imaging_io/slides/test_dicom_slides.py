import shutil

import numpy as np
import openslide
import pytest
from pydicom import uid

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.slides import find_slides, open_slide
from tests.slide_files import dataset, dicom_level, picture, psnr, reduced, swapped_profile, whole, write_dicom_slide

PIXELS = picture(380, 252)


def save(path, pixels=PIXELS, **options):
    dicom_level(pixels, "2.25.1", **{"codec": "raw"} | options).save_as(path, enforce_file_format=True)
    return str(path)


@pytest.mark.parametrize("codec", ["rgb", "ycbcr", "jpeg2000", "raw"])
def test_levels_match_openslide(tmp_path, codec):
    paths = write_dicom_slide(tmp_path, PIXELS, codec=codec, mpp=(0.25, 0.3))
    with open_slide(paths[::-1]) as slide, openslide.OpenSlide(paths[0]) as reference:
        assert (slide.reader, slide.mpp, slide.objective_power) == ("dicom", (0.25, 0.3), 20)
        assert [plane.downsample for plane in slide.planes[::4]] == [(1, 1), (4, 4)]
        for plane in slide.planes[::4]:
            expected = np.asarray(reference.read_region((0, 0), plane.level, plane.size))[..., :3]
            assert np.array_equal(whole(slide, plane), expected)


@pytest.mark.parametrize(
    ("table", "fragments"), [("basic", 1), ("basic", 3), ("none", 1), ("none", 3), ("extended", 1)]
)
def test_frames_are_found_with_any_offset_table(tmp_path, table, fragments):
    with open_slide([save(tmp_path / "a.dcm", codec="jpegls", table=table, fragments=fragments)]) as slide:
        assert np.array_equal(whole(slide), PIXELS)


def test_sparse_frames_go_where_they_say(tmp_path):
    expected = PIXELS.copy()
    expected[:128, 128:256] = 255
    with open_slide([save(tmp_path / "a.dcm", places=[5, 0, 3, 2, 4])]) as slide:
        assert np.array_equal(whole(slide), expected)
        assert slide.overview(1).absent.sum() == 128 * 128


def test_a_level_split_over_files(tmp_path):
    tags = {"ConcatenationUID": "2.25.2", "DimensionOrganizationType": "TILED_FULL"}
    paths = [
        save(tmp_path / f"{start}.dcm", places=range(start, stop), ConcatenationFrameOffsetNumber=start, **tags)
        for start, stop in [(0, 2), (2, 6)]
    ]
    assert np.array_equal(whole(open_slide(paths)), PIXELS)
    with pytest.raises(SourceError, match="lacks frames"):
        open_slide(paths[:1])


def test_a_padded_level_goes_by_its_spacing(tmp_path):
    padded = np.pad(reduced(PIXELS, 4), ((0, 65), (0, 33), (0, 0)))
    slide = open_slide([save(tmp_path / "0.dcm"), save(tmp_path / "1.dcm", padded, mpp=2)])
    assert slide.planes[4].downsample == (4, 4)


def test_another_region_is_not_taken_for_a_level(tmp_path):
    with pytest.raises(SourceError, match="several regions"):
        open_slide([save(tmp_path / "0.dcm"), save(tmp_path / "1.dcm", picture(200, 250))])


def test_the_profile_comes_from_the_optical_path(tmp_path):
    path = save(tmp_path / "a.dcm", OpticalPathSequence=[dataset(ICCProfile=swapped_profile())])
    assert psnr(whole(open_slide([path], icc=True)), PIXELS[..., ::-1]) > 45


def test_a_series_is_one_slide(tmp_path):
    first = write_dicom_slide(tmp_path / "a", PIXELS, levels=(4, 1))
    second = write_dicom_slide(tmp_path / "b", PIXELS)
    second[1] = shutil.move(second[1], f"{tmp_path}/IM0001")
    shutil.copy(first[0], tmp_path / "a/z-copy.DCM")
    save(tmp_path / "ct.dcm", SOPClassUID=uid.CTImageStorage)
    (tmp_path / "README").write_text("Scanned twice.")
    (tmp_path / "broken.dcm").write_bytes(b"")
    slides, others = find_slides(list(storage.walk(str(tmp_path))))
    assert [[file.path for file in slide.files] for slide in slides] == [first[::-1], second]
    assert all(slide.slide_id.startswith("2.25.") and slide.patient == "patient-7" for slide in slides)
    assert {file.path.removeprefix(f"{tmp_path}/"): (error.status, error.reason) for file, error in others} == {
        "a/label.dcm": ("skipped", "companion"),
        "b/label.dcm": ("skipped", "companion"),
        "a/z-copy.DCM": ("skipped", "duplicate"),
        "ct.dcm": ("skipped", "not_a_slide"),
        "README": ("skipped", "not_a_slide"),
        "broken.dcm": ("failed", "unreadable"),
    }
