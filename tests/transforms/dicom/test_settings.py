import pytest

from imaging_io.errors import UsageError
from pipelines import dicom
from transforms.dicom.settings import DicomSettings
from transforms.volumes.settings import WINDOWS


def settings(**given):
    return DicomSettings(input="in", output="out", **given)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("int16", 0, 1)),
        ({"window": "Lung,pe"}, ("float32", 0, 2)),
        ({"center": "mean"}, ("float32", None, 1)),
        ({"modality": "MR"}, ("float32", 0, 1)),
        ({"window": "pe", "encoding": "png"}, ("uint8", 0, 1)),
        ({"preset": "rsna"}, ("float32", 0.25, 3)),
        ({"preset": "rsna", "neighbors": 2}, ("float32", 0.25, 5)),
        ({"preset": "rsna", "window": "lung,pe"}, ("float32", 0.25, 2)),
        ({"preset": "rsna", "dtype": "uint8"}, ("uint8", 0, 3)),
        ({"preset": "rsna", "window": "none", "channels": 1}, ("float32", 0, 1)),
    ],
)
def test_defaults_follow_what_was_given(given, expected):
    found = settings(**given)
    assert (found.dtype, found.fixed_center(), found.channel_count()) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"size": "0"}, "side or HxW"),
        ({"size": "100000"}, "from 1 to 8192"),
        ({"spacing": "1,1,1"}, "one number or y,x"),
        ({"unit": "volume", "spacing": "1,1"}, "one number or z,y,x"),
        ({"unit": "volume", "neighbors": 1}, "--unit=slice"),
        ({"window": "lungs"}, "Did you mean lung"),
        ({"window": "400:40"}, "LOW below HIGH"),
        ({"window": "lung", "dtype": "int16"}, "cannot hold"),
        ({"window": "lung", "modality": "MR"}, "is in HU"),
        ({"modality": "mri"}, "MR for MRI"),
        ({"window": "lung,pe", "channels": 3}, "repeats one channel"),
        ({"window": "lung,pe", "encoding": "jpeg"}, "2 channels"),
        ({"encoding": "png"}, "needs --window"),
        ({"dtype": "uint8"}, "needs --window"),
        ({"center": "median"}, "mean, or a number"),
        ({"center": "1e40"}, "a number within"),
        ({"window": "0:1e40"}, "LOW:HIGH"),
        ({"floor": "-1e40"}, "at least"),
        ({"center": "mean", "splits": "a=1"}, "named train"),
        ({"tags": "SliceThicknes"}, "Did you mean SliceThickness"),
        ({"tags": "PixelData"}, "binary"),
        ({"series_filter": "ORIGINAL"}, "KEYWORD:REGEX"),
        ({"series_filter": "ImageType:("}, "not a regular expression"),
        ({"assume_rescale": "1"}, "SLOPE,INTERCEPT"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(UsageError, match=message):
        settings(**given)


def test_a_filter_may_hold_commas():
    found = settings(series_filter=r"ConvolutionKernel:B\d{1,2},ImageType:ORIGINAL")
    assert found.filters() == (("ConvolutionKernel", ":", r"B\d{1,2}"), ("ImageType", ":", "ORIGINAL"))


def test_help_names_every_window(capsys):
    with pytest.raises(SystemExit):
        dicom.main(["--help"])
    text = capsys.readouterr().out
    assert all(name in text for name in WINDOWS)
