import pytest
from pydicom import uid

from imaging_io.errors import SourceError
from tests.dicom_files import frames_of, item, noise, write_dicom

CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}


def derived(*terms, **elements):
    return {"ImageType": ["DERIVED", "SECONDARY", *terms], **elements}


def mapping(unit):
    return {"RealWorldValueMappingSequence": [item(MeasurementUnitsCodeSequence=[item(CodeValue=unit)])]}


@pytest.mark.parametrize(
    ("elements", "reason"),
    [
        ({"RescaleType": "100ug/cm3"}, "not_hounsfield"),
        (derived("AXIAL", "MAT_SPECIFIC", RescaleType="HU"), "not_hounsfield"),
        (derived("PERFUSION", "RCBF", RescaleType="US"), "not_hounsfield"),
        (mapping("mg/ml"), "not_hounsfield"),
        ({"SharedFunctionalGroupsSequence": [item(**mapping("s"))]}, "not_hounsfield"),
        (derived("AXIAL", "CT_SOM5 MIP"), "projection"),
        (derived("REFORMATTED", "MIN IP"), "projection"),
        (derived("MPR", SeriesDescription="Lung MIP 10mm"), "projection"),
        (derived("AXIAL", DerivationCodeSequence=[item(CodeValue="113078")]), "projection"),
        ({"VolumeBasedCalculationTechnique": "MAX_IP"}, "projection"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "CT_SOM5 MON"]}, "bolus_tracking"),
        ({"SeriesDescription": "PreMonitoring  10.0  B30s"}, "bolus_tracking"),
        ({"Modality": "MR", "ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
        (CAPTURE | {"RescaleSlope": None}, "secondary_capture"),
        (CAPTURE | {"SeriesDescription": "Dose Report"}, "secondary_capture"),
    ],
)
def test_what_is_no_plain_scan_is_skipped(tmp_path, elements, reason):
    path = write_dicom(tmp_path / "a", noise(), **elements)
    with pytest.raises(SourceError) as caught:
        frames_of(path, modalities=("CT", "MR"))
    assert (caught.value.status, caught.value.reason) == ("skipped", reason)
    if reason not in ("mosaic", "secondary_capture"):
        assert f"--also_take={reason}" in caught.value.detail and frames_of(path, also_take=(reason,))


@pytest.mark.parametrize(
    "elements",
    [
        {"RescaleType": "US"},
        {"RescaleType": "Hounsfield Unit"},
        mapping("[hnsf'U]"),
        derived("AXIAL", "VMI"),
        derived("AXIAL", "MAT_REMOVED"),
        derived("REFORMATTED", "AVERAGE", SeriesDescription="Hemipelvis"),
        {"SeriesDescription": "CTA with bolus tracking, source for MIP"},
        CAPTURE | {"SeriesDescription": "Low dose chest"},
    ],
)
def test_plain_ct_stays(tmp_path, elements):
    assert len(frames_of(write_dicom(tmp_path / "a", noise(), **elements))) == 1


def test_each_frame_of_an_enhanced_image_is_judged(tmp_path):
    groups = [
        item(CTImageFrameTypeSequence=[item(FrameType=["DERIVED", "PRIMARY", "PERFUSION", contrast])])
        for contrast in ("MTT", "NONE")
    ]
    path = write_dicom(tmp_path / "a", noise(0, (2, 16, 16)), PerFrameFunctionalGroupsSequence=groups)
    assert [frame.number for frame in frames_of(path)] == [1]
