"""Annotations of the series of tests/dicom_files.py: RTSTRUCT written by pydicom, SEG by highdicom."""

import warnings

import numpy as np
import pydicom
from pydicom import FileMetaDataset, uid

from tests.dicom_files import item, write_series

# What highdicom asks of a source image.
_REQUIRED = dict.fromkeys(
    ("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"), ""
)


def placed_series(folder, number, slices=4, shape=(16, 16), **elements):
    elements = {"FrameOfReferenceUID": f"1.4.{number}", "SliceThickness": 2, **_REQUIRED, **elements}
    return write_series(folder, number, slices, shape, **elements)


def square(z, left=1.5, top=1.5, side=4):
    """By default around the pixels [2:6, 2:6] of a series of 1 mm pixels."""
    return [(left, top, z), (left + side, top, z), (left + side, top + side, z), (left, top + side, z)]


def write_rtstruct(path, number, regions, series=True, syntax=uid.ImplicitVRLittleEndian, undefined=False, **elements):
    """For series `number`. `regions` has contours by name: each a list of points, or a (type, points) tuple."""

    def contour(drawn):
        kind, points = drawn if isinstance(drawn, tuple) else ("CLOSED_PLANAR", drawn)
        data = [f"{value:.5f}" for value in np.ravel(points)]
        return item(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=data)

    named = item(SeriesInstanceUID=f"1.2.{number}.1" if series else "1.9.9")
    place = item(
        FrameOfReferenceUID=f"1.4.{number}", RTReferencedStudySequence=[item(RTReferencedSeriesSequence=[named])]
    )
    structures = item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[path.name]),
        Modality="RTSTRUCT",
        PatientID=f"SECRET-{number}",
        StudyInstanceUID=f"1.2.{number}",
        SeriesInstanceUID=f"1.2.{number}.9",
        ReferencedFrameOfReferenceSequence=[place],
        StructureSetROISequence=[item(ROINumber=7 + at, ROIName=name) for at, name in enumerate(regions)],
        ROIContourSequence=[
            item(ReferencedROINumber=7 + at, ContourSequence=list(map(contour, contours)))
            for at, contours in reversed(list(enumerate(regions.values())))
        ],
    )
    structures.update(elements)
    for element in structures.iterall() if undefined else ():
        element.is_undefined_length = element.VR == "SQ"
        for inner in element.value if element.VR == "SQ" else ():
            inner.is_undefined_length_sequence_item = True
    structures.file_meta = FileMetaDataset()
    structures.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, structures, enforce_file_format=True)
    return path


def write_seg(path, images, pixels, names, kind="BINARY", affine=None, **options):
    """`pixels` is (slices, rows, columns[, segments]) in the order of `images`, or on the grid of `affine`."""
    import highdicom
    from pydicom.sr.codedict import codes

    described = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    sources = [pydicom.dcmread(image) for image in images]
    if affine is not None:
        pixels = highdicom.Volume(pixels, np.array(affine, float), "PATIENT", sources[0].FrameOfReferenceUID)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seg = highdicom.seg.Segmentation(
            sources, pixels, kind, described, "1.5.1", 9, "1.5.1.1", 1, "maker", "model", "1", "1", **options
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    seg.save_as(path)
    return path
