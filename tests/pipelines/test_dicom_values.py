"""Headers that mislead about what the stored values mean."""

import cv2
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from imaging_io import open_dataset
from pipelines import dicom
from tests.dicom_files import item, noise, write_dicom
from tests.jobs import run_job


def head(seed, padding=None, metal=None):
    """In HU: air, fat, skull and brain."""
    image = np.full((96, 96), -1000, np.float32)
    for radius, value in ((36, -90), (32, 1400), (28, 15)):
        cv2.circle(image, (48, 48), radius, value, cv2.FILLED)
    image = cv2.GaussianBlur(image, (0, 0), 0.7).astype(np.int16) + noise(seed, image.shape, -30, 30)
    if padding:
        image[np.hypot(*(np.indices(image.shape) - 47.5)) > 47] = padding
    if metal is not None:
        image[40:56, 40:56] = metal
    return image


def write_alone(folder, name, pixels, **elements):
    write_dicom(folder / name, pixels, SeriesInstanceUID=uid.generate_uid(entropy_srcs=[name]), **elements)


def images(output):
    dataset = open_dataset(str(output.folder), accept_failed=True)
    names = (source.rpartition("/")[2] for source in dataset.index["source"].to_pylist())
    return {name: record["image"][..., 0] for name, record in zip(names, dataset, strict=True)}


def test_values_that_lost_their_sign_are_mended_and_metal_is_not(tmp_path):
    wrapped = {  # HU, the bits that hold them, and what the header says
        "plain": (head(0), 12, {"BitsStored": 12}),
        "padded": (head(1, padding=-2000), 12, {"BitsStored": 12}),
        "with metal": (head(2, metal=2900), 12, {"BitsStored": 12}),
        "no air": (head(3)[30:66, 30:66], 12, {"BitsStored": 12}),
        "only brain": (noise(13, (32, 32), -4, 50), 12, {"BitsStored": 12}),
        "only air": (head(4)[:10], 12, {"BitsStored": 12}),
        "16 bits": (head(5), 16, {}),
        "12 bits in 16": (head(6), 12, {"PixelRepresentation": 1}),
        "shifted": (head(7, padding=-3024), 16, {"RescaleIntercept": -1024}),
    }
    for name, (hounsfield, bits, header) in wrapped.items():
        header = {"RescaleIntercept": 0} | header
        stored = (hounsfield - header["RescaleIntercept"]).view("u2") & (2**bits - 1)
        write_alone(tmp_path / "in", name, stored, **header)
    sound = {
        "usual": (head(8, metal=3071).clip(-1024), -1024),
        "clipped, dense": (head(9, metal=3090).clip(0), 0),
        "clipped, saturated": (head(10, metal=4095).clip(0), 0),
        "clipped, mottled": (head(11, metal=noise(0, (16, 16), 2500, 4096)).clip(0), 0),
        "noise": (noise(12, (96, 96), 0, 4096), 0),
    }
    for name, (hounsfield, intercept) in sound.items():
        write_alone(
            tmp_path / "in", name, (hounsfield - intercept).view("u2"), BitsStored=12, RescaleIntercept=intercept
        )

    output = run_job(dicom, tmp_path / "out", input=tmp_path / "in")
    np.testing.assert_equal(images(output), {name: case[0].clip(-1024) for name, case in (wrapped | sound).items()})
    assert {name for name, row in output.sources.items() if "read as signed" in row["warning"]} == wrapped.keys()


def test_what_could_be_air_or_metal_fails_until_a_flag_settles_it(tmp_path):
    stored = np.pad(np.full((8, 8), 3096, "u2"), 6, constant_values=40)
    write_dicom(tmp_path / "in" / "a", stored, BitsStored=12, RescaleIntercept=0)
    row = run_job(dicom, tmp_path / "out", 3, input=tmp_path / "in").sources["a"]
    assert row["reason"] == "unclear_sign" and "--assume_sign" in row["detail"]
    for sign, expected in (("signed", -1000), ("unsigned", 3096)):
        image = images(run_job(dicom, tmp_path / sign, input=tmp_path / "in", assume_sign=sign))["a"]
        assert (image[0, 0], image[10, 10]) == (40, expected)


RADIOGRAPH = {"Modality": "DX", "BitsStored": 12, "RescaleSlope": None, "RescaleIntercept": None}


def test_radiographs_have_one_polarity_and_dark_padding(tmp_path):
    picture = noise(0, (16, 8), 100, 4096, "u2")
    write_alone(tmp_path / "in", "positive", picture, **RADIOGRAPH)
    write_alone(tmp_path / "in", "negative", 4095 - picture, PhotometricInterpretation="MONOCHROME1", **RADIOGRAPH)
    write_alone(tmp_path / "in", "inverse", 4095 - picture, PresentationLUTShape="INVERSE", **RADIOGRAPH)
    found = images(run_job(dicom, tmp_path / "out", input=tmp_path / "in", modality="DX", size=16))
    expected = np.pad(picture, ((0, 0), (4, 4)), constant_values=picture.min())
    np.testing.assert_equal(found, dict.fromkeys(("positive", "negative", "inverse"), expected))


@pytest.mark.filterwarnings("ignore:Applying a VOI LUT on a float")
def test_the_header_window_follows_its_function_or_table(tmp_path):
    def table(first, bits):
        lut = item()
        lut.add_new("LUTDescriptor", "SS" if first < 0 else "US", [3000, first, bits])
        lut.add_new("LUTData", "OW", (np.linspace(0, 1, 3000) ** 0.4 * (2**bits - 1)).astype("<u2").tobytes())
        return {"VOILUTSequence": [lut]}

    window = {"WindowCenter": 2000, "WindowWidth": 30}
    cases = {  # the header, and what pydicom gives for white
        "sigmoid": ({"WindowCenter": 2000, "WindowWidth": 1500, "VOILUTFunction": "SIGMOID"}, 4095),
        "exact": (window | {"VOILUTFunction": "LINEAR_EXACT"}, 4095),
        "table": (table(500, 10), 1023),
        "table and window": (table(0, 16) | window | {"PhotometricInterpretation": "MONOCHROME1"}, 65535),
        "rescaled": (table(-700, 12) | {"RescaleSlope": 1, "RescaleIntercept": -1000}, 4095),
    }
    for name, (header, _) in cases.items():
        write_alone(tmp_path / "in", name, np.arange(4096, dtype="u2").reshape(64, 64), **RADIOGRAPH | header)
    found = images(run_job(dicom, tmp_path / "out", input=tmp_path / "in", modality="DX", window="header"))
    for name, (_, white) in cases.items():
        image = pydicom.dcmread(tmp_path / "in" / name)
        shown = apply_voi_lut(apply_modality_lut(image.pixel_array, image), image) / white
        expected = 1 - shown if image.PhotometricInterpretation == "MONOCHROME1" else shown
        assert np.allclose(found[name], expected, atol=1e-6), name
