"""Saves the regions of the demo's CT as a planning system would: an RTSTRUCT of contours, slice by slice."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid


def write_rtstruct(path: Path, images: Sequence[Dataset], regions: dict[str, np.ndarray]) -> None:
    """`regions` has a boolean volume for each name, with a plane for each of the axial `images`."""
    first = images[0]
    study = _item(RTReferencedSeriesSequence=[_item(SeriesInstanceUID=first.SeriesInstanceUID)])
    structures = _item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=["outlines", first.SeriesInstanceUID]),
        SeriesInstanceUID=uid.generate_uid(entropy_srcs=["series of outlines", first.SeriesInstanceUID]),
        StudyInstanceUID=first.StudyInstanceUID,
        PatientID=first.PatientID,
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            _item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            _item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=first.FrameOfReferenceUID)
            for number, name in enumerate(regions, 1)
        ],
        ROIContourSequence=[
            _item(ReferencedROINumber=number, ContourSequence=_contours(images, region))
            for number, region in enumerate(regions.values(), 1)
        ],
    )
    structures.file_meta = FileMetaDataset()
    structures.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    structures.save_as(path, enforce_file_format=True)


def _contours(images: Sequence[Dataset], region: np.ndarray) -> list[Dataset]:
    contours = []
    for image, plane in zip(images, region, strict=True):
        for outline in cv2.findContours(plane.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            if len(outline) >= 3:
                offsets = np.pad(outline[:, 0] * image.PixelSpacing[::-1], ((0, 0), (0, 1)))
                contours.append(
                    _item(
                        ContourGeometricType="CLOSED_PLANAR",
                        NumberOfContourPoints=len(outline),
                        ContourData=(offsets + image.ImagePositionPatient).round(2).ravel().tolist(),
                    )
                )
    return contours


def _item(**elements: Any) -> Dataset:
    item = Dataset()
    for keyword, value in elements.items():
        setattr(item, keyword, value)
    return item
