import numpy as np
import pydicom
import pytest
from pydicom import uid

from imaging_io import storage
from imaging_io.dicom.conditions import Condition
from imaging_io.dicom.keywords import tag_feature, tag_value
from imaging_io.errors import SourceError, StorageError
from tests.dicom_files import LOSSLESS, frames_of, item, noise, stored_values, write_dicom


def verdict(path, **selection):
    with pytest.raises(SourceError) as caught:
        frames_of(path, **selection)
    return caught.value.status, caught.value.reason


def rewritten(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ({"Modality": "MR"}, ("skipped", "other_modality")),
        ({"Modality": "SM", "NumberOfFrames": 500_000}, ("skipped", "other_modality")),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, ("skipped", "localizer")),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "PixelSpacing": None}, ("skipped", "secondary_capture")),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, ("skipped", "secondary_capture")),
        ({"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]}, ("skipped", "secondary_capture")),
        ({"BurnedInAnnotation": "YES"}, ("skipped", "burned_in_annotation")),
        ({"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"}, ("skipped", "colour_image")),
        ({"RescaleType": "MGML"}, ("skipped", "not_hounsfield")),
        ({"RescaleSlope": None}, ("failed", "no_rescale")),
        ({"RescaleIntercept": ""}, ("failed", "no_rescale")),
        ({"RescaleSlope": 0}, ("failed", "no_rescale")),
        ({"Rows": 65535, "Columns": 65535}, ("failed", "too_large")),
        ({"NumberOfFrames": 2_000_000_000}, ("failed", "too_large")),
        ({"NumberOfFrames": 2}, ("failed", "truncated")),
        ({"Rows": 0}, ("failed", "bad_header")),
        ({"BitsAllocated": 1, "BitsStored": 1}, ("failed", "unsupported_pixels")),
        ({"ImagePositionPatient": [1, 2]}, ("failed", "bad_number")),
        ({"ImagePositionPatient": [1, 2, 1e55]}, ("failed", "bad_number")),
        ({"RescaleSlope": 1e36}, ("failed", "bad_number")),
    ],
)
def test_what_is_not_taken_says_why(tmp_path, elements, expected):
    assert verdict(write_dicom(tmp_path / "a", noise(), **elements)) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("notes.xml", b"<?xml version='1.0'?>" * 20, ("skipped", "not_dicom")),
        ("README", b"short", ("skipped", "not_dicom")),
        (".keep", b"", ("skipped", "not_dicom")),
        ("index.bin", b"\x08\x00" + bytes(range(256)), ("skipped", "not_dicom")),
        ("._a.dcm", b"\x00\x05\x16\x07" * 100, ("skipped", "not_dicom")),
        ("a.dcm", b"", ("failed", "truncated")),
        ("IM0001", b"", ("failed", "truncated")),
        ("a.dcm", b"<html>403 Forbidden</html>" * 20, ("failed", "bad_header")),
        ("a.DCM", bytes(5000), ("failed", "bad_header")),
    ],
)
def test_other_files_are_skipped_unless_they_should_have_been_dicom(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert verdict(tmp_path / name) == expected


def test_a_report_is_skipped_but_an_image_without_pixels_fails(tmp_path):
    for sop_class, expected in ((uid.BasicTextSRStorage, "skipped"), (uid.CTImageStorage, "failed")):
        image = pydicom.dcmread(write_dicom(tmp_path / "a", noise(), SOPClassUID=sop_class))
        del image.PixelData
        image.save_as(tmp_path / "a")
        assert verdict(tmp_path / "a")[0] == expected


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_no_preamble_and_no_meta_group(tmp_path, syntax):
    data = write_dicom(tmp_path / "a", noise(), syntax).read_bytes()
    meta_end = 144 + int.from_bytes(data[140:144], "little")
    for start in (128, 132, meta_end):
        (tmp_path / "a").write_bytes(data[start:])
        assert np.array_equal(stored_values(tmp_path / "a")[0], noise())


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
@pytest.mark.parametrize("undefined_length", [True, False])
def test_nested_elements_and_an_icon_are_not_the_image(tmp_path, syntax, undefined_length):
    inner = item(SeriesInstanceUID="9.9", ReferencedImageSequence=[item(RescaleSlope=7), item()])
    icon = item(Rows=2, Columns=2, BitsAllocated=8)
    icon.add_new("PixelData", "OB", bytes(4))
    path = write_dicom(tmp_path / "a", noise(), syntax, RelatedSeriesSequence=[inner], IconImageSequence=[icon])
    image = pydicom.dcmread(path)
    image.private_block(0x0099, "LONG", create=True).add_new(1, "OB", bytes(50_000))
    for element in (element for element in image.iterall() if element.VR == "SQ"):
        element.is_undefined_length = undefined_length
        for one in element.value:
            one.is_undefined_length_sequence_item = undefined_length
    image.save_as(path)
    (frame,) = frames_of(path)
    assert (frame.instance.series_uid, frame.calibration.slope) == ("1.2.1.1", 1)
    assert np.array_equal(stored_values(path)[0], noise())


def test_decimal_commas_are_decimals(tmp_path):
    path = write_dicom(tmp_path / "a", noise(), PixelSpacing=["1.43", "0.75"], z="-12.5", RescaleSlope="2.25")
    for number in (b"1.43", b"0.75", b"-12.5", b"2.25"):
        rewritten(path, number, number.replace(b".", b","))
    (frame,) = frames_of(path)
    assert (frame.plane.spacing, frame.position, frame.calibration.slope) == ((1.43, 0.75), (0, 0, -12.5), 2.25)
    assert verdict(rewritten(path, b"1,43\\0,75", b"1,43,0,75")) == ("failed", "bad_number")


def test_a_rescale_is_assumed_only_where_there_is_none(tmp_path):
    bare = write_dicom(tmp_path / "a", noise(), RescaleSlope=None, RescaleIntercept=None)
    whole = write_dicom(tmp_path / "b", noise())
    found = [frames_of(path, assumed_rescale=(2, -1000))[0].calibration[1:3] for path in (bare, whole)]
    assert found == [(2, -1000), (1, -1024)]


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ({"PixelPaddingValue": ("SS", -2000)}, (-2000, -2000)),
        ({"PixelPaddingValue": ("US", 63536)}, (-2000, -2000)),
        ({"PixelPaddingValue": ("US", 2048), "BitsStored": 12}, (-2048, -2048)),
        ({"PixelPaddingValue": ("SS", -2048), "BitsStored": 12}, (-2048, -2048)),
        ({"PixelPaddingValue": ("SS", 4000), "PixelPaddingRangeLimit": ("SS", 3900)}, (3900, 4000)),
        ({"PixelPaddingValue": ("US", 65535), "PixelRepresentation": 0}, (65535, 65535)),
    ],
)
def test_padding_is_read_as_the_pixels_are(tmp_path, elements, expected):
    assert frames_of(write_dicom(tmp_path / "a", noise(), **elements))[0].calibration.padding == expected


def test_blank_uids_fall_back_on_the_meta_group_and_the_frame_of_reference(tmp_path):
    def series_uid(name, reference):
        path = write_dicom(tmp_path / name, noise(), SeriesInstanceUID="", FrameOfReferenceUID=reference)
        return frames_of(path)[0].instance.series_uid

    assert series_uid("a/1", "1.5") == series_uid("b/2", "1.5") != series_uid("a/3", "1.6")
    assert series_uid("a/1", None) == series_uid("a/2", None) != series_uid("b/1", None)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_keywords_become_typed_values(tmp_path, syntax):
    given = {
        "KVP": 120.5,
        "SeriesNumber": 3,
        "Rows": 16,
        "ImageType": ["A", "B"],
        "StationName": "Müller",
        "CTDIvol": 2.5,
    }
    path = write_dicom(
        tmp_path / "a", noise(), syntax, SpecificCharacterSet="ISO_IR 192", PixelPaddingValue=("SS", -5), **given
    )
    expected = given | {"PixelPaddingValue": -5, "SliceThickness": None, "TransferSyntaxUID": syntax}
    (frame,) = frames_of(path, keywords=tuple(expected))
    assert {name: tag_value(name, text) for name, text in zip(expected, frame.values, strict=True)} == expected
    assert [tag_feature(name).type for name in given] == ["float", "int64", "int64", "bytes", "bytes", "float"]


def test_filters(tmp_path):
    path = write_dicom(tmp_path / "a", noise())
    assert frames_of(path, filters=(Condition("ImageType", ":", r"^ORIGINAL\\.*AXIAL"),))
    assert verdict(
        path, filters=(Condition("ImageType", ":", "ORIGINAL"), Condition("ConvolutionKernel", ":", "B30"))
    ) == (
        "skipped",
        "filtered_out",
    )


def test_a_network_fault_is_not_a_bad_file(tmp_path, monkeypatch):
    def fail(*args):
        raise StorageError("the network is down")

    path = write_dicom(tmp_path / "a", noise())
    for function in ("view_ranges", "open_read"):
        monkeypatch.setattr(storage, function, fail)
        with pytest.raises(StorageError):
            stored_values(path)


@pytest.mark.parametrize("syntax", LOSSLESS[:4], ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("undefined_length", [True, False])
def test_keywords_are_found_in_functional_groups_and_sequences(tmp_path, syntax, undefined_length):
    elements = {
        "SpecificCharacterSet": "ISO_IR 192",
        "KVP": "",
        "SharedFunctionalGroupsSequence": [item(CTReconstructionSequence=[item(ConvolutionKernel="B30f")])],
        "PerFrameFunctionalGroupsSequence": [item(CTXRayDetailsSequence=[item(KVP=kvp)]) for kvp in (80, 140)],
        "RequestAttributesSequence": [item(RequestedProcedureDescription="Schädel", AccessionNumber="7")],
        "OriginalAttributesSequence": [item(ModifiedAttributesSequence=[item(InstitutionName="Replaced")])],
    }
    image = pydicom.dcmread(path := write_dicom(tmp_path / "a", noise(0, (2, 16, 16)), syntax, **elements))
    for element in (element for element in image.iterall() if element.VR == "SQ"):
        element.is_undefined_length = undefined_length
    image.save_as(path)
    keywords = ("KVP", "ConvolutionKernel", "RequestedProcedureDescription", "AccessionNumber", "InstitutionName")
    assert [frame.values for frame in frames_of(path, keywords=keywords)] == [
        (kvp, "B30f", "Schädel", "", "") for kvp in ("80.0", "140.0")
    ]
    filters = tuple(map(Condition.parse, ("KVP>100", "ConvolutionKernel:B30")))
    assert [(frame.number, frame.traits.kernel) for frame in frames_of(path, filters=filters)] == [(1, "B30f")]


def test_asking_for_a_nested_keyword_does_not_change_the_image(tmp_path):
    path = write_dicom(
        tmp_path / "a", noise(), PixelSpacing=None, RequestAttributesSequence=[item(PixelSpacing=[9, 9])]
    )
    (frame,) = frames_of(path, keywords=("PixelSpacing",))
    assert (frame.values, frame.plane.spacing) == (("9.0\\9.0",), None)


@pytest.mark.parametrize(
    ("elements", "heights"),
    [
        ({"SpacingBetweenSlices": 2, "SliceThickness": 3}, [10, 12, 14]),
        ({"SliceThickness": 3}, [10, 13, 16]),
        ({"GridFrameOffsetVector": [0, 1, 5]}, [10, 11, 15]),
        ({"SliceLocationVector": [-10, -9, -8]}, [10, 9, 8]),
        ({"SliceThickness": 3, "FrameTime": 40}, [None] * 3),
        ({}, [None] * 3),
    ],
)
def test_the_frames_of_a_classic_multi_frame_image_are_placed(tmp_path, elements, heights):
    frames = frames_of(write_dicom(tmp_path / "a", noise(0, (3, 16, 16)), z=10, **elements))
    assert [frame.position and frame.position[2] for frame in frames] == heights
