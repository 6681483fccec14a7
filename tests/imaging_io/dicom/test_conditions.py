"""The conditions of --series_filter."""

import pytest

from imaging_io.dicom.conditions import Condition, holds
from imaging_io.errors import UsageError
from transforms.dicom.settings import DicomSettings


def filters(text):
    return DicomSettings(input="in", output="out", series_filter=text).filters()


@pytest.mark.parametrize(
    ("condition", "passing", "failing"),
    [
        ("SliceThickness<=3", ["3.000", "0,625", "3e0"], ["10", "3.01", "", "thin"]),
        ("SliceThickness < 3", ["2.5"], ["3"]),
        ("GantryDetectorTilt>-1", ["0"], ["-1", "-20"]),
        ("KVP==120", ["120.0"], ["100", ""]),
        ("KVP!=120", ["100"], ["120.0", ""]),
        ("PixelSpacing<=1", ["0.7\\0.7"], ["0.7\\1.2"]),
        ("ImageType=AXIAL", ["ORIGINAL\\PRIMARY\\AXIAL"], ["ORIGINAL\\PARAXIAL", ""]),
        ("ConvolutionKernel!=B70f", ["B30f"], ["B70f\\3", ""]),
        ("StudyDate>=20200102", ["20200102"], ["20200101"]),
        ("PatientAge>=18", ["018Y", "240M", "45"], ["017Y", "030D", "020M"]),
        ("RecommendedDisplayFrameRateInFloat>=0.7", ["0.699999988079071"], ["0.69"]),
        ("SeriesDescription:<=3", ["thin <=3"], ["2"]),
    ],
)
def test_a_condition_tells_values_apart(condition, passing, failing):
    assert [value for value in [*passing, *failing] if holds(Condition.parse(condition), value)] == passing


def test_a_pattern_keeps_its_own_commas_and_signs():
    assert filters(r"SeriesDescription:Lung,WW=1\d{1,3}, SliceThickness>=1,KVP<140,ImageType:AX") == (
        ("SeriesDescription", ":", r"Lung,WW=1\d{1,3}"),
        ("SliceThickness", ">=", "1"),
        ("KVP", "<", "140"),
        ("ImageType", ":", "AX"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SliceThickness", "in quotes"),  # what a shell leaves of SliceThickness>3
        ("SliceThickness<=3mm", "one number"),
        ("SliceThickness<=2,5", "one number"),
        ("SliceThickness=<3", "one number"),
        ("SeriesDescription>3", "holds text"),
        ("ImageType:AXIAL,slicethicknes<=3", "Did you mean SliceThickness"),
    ],
)
def test_a_bad_comparison_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        filters(text)
