"""A small drawn cohort of chest CT for the demo, laid out like the RSNA pulmonary-embolism set."""

import csv
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from pipelines.demo_outlines import write_rtstruct

_PATIENTS, _SLICES, _SIDE = 6, 20, 256
_GAP_MM, _PIXEL_MM = 5.0, 1.4
_PADDING = -2000
_AIR, _LUNG, _FAT, _CLOT, _MUSCLE, _MARROW, _CONTRAST, _BONE = -1000, -840, -95, 35, 50, 220, 340, 900
_IN_LUNG, _IN_TUMOUR = 1, 2
_TUMOUR_NAMES = ("GTV", "GTV-1", "gtv_primary")  # each clinic has a spelling of its own


def write_ct_study(folder: str | Path, outlined: bool = False) -> tuple[Path, Path]:
    """Writes a series for each of six patients, half of whom have an embolus. Returns the scans and their labels.

    All have a lung tumour. With `outlined`, an RTSTRUCT of it and of the lungs lies beside each series.
    """
    scans, labels = Path(folder) / "ct", Path(folder) / "ct_labels.csv"
    rows = []
    for patient in range(_PATIENTS):
        exam, images, regions = scans / f"exam-{patient + 1}", [], []
        exam.mkdir(parents=True, exist_ok=True)
        has_embolus = patient % 2 == 0
        for number in range(_SLICES):
            shows_embolus = has_embolus and abs(number - 9 - patient // 2) <= 2
            hounsfield, region = _draw_chest(number / (_SLICES - 1), patient, shows_embolus)
            image = _dataset(hounsfield, patient, number)
            image.save_as(exam / f"{number + 1:03}.dcm", enforce_file_format=True)
            images.append(image)
            regions.append(region)
            uids = image.StudyInstanceUID, image.SeriesInstanceUID, image.SOPInstanceUID
            rows.append([*uids, int(shows_embolus), int(not has_embolus)])
        if outlined:
            volume = np.stack(regions)
            named = {"Lungs": volume > 0, _TUMOUR_NAMES[patient % 3]: volume == _IN_TUMOUR}
            write_rtstruct(exam / "rtstruct.dcm", images, named)
    with labels.open("w", newline="") as stream:
        header = [
            "StudyInstanceUID",
            "SeriesInstanceUID",
            "SOPInstanceUID",
            "pe_present_on_image",
            "negative_exam_for_pe",
        ]
        csv.writer(stream).writerows([header, *rows])
    return scans, labels


def _draw_chest(height: float, patient: int, shows_embolus: bool) -> tuple[np.ndarray, np.ndarray]:
    """One slice in HU, from the diaphragm at height 0 to the apices at 1, and the region of each pixel."""
    build, vessels = 0.92 + 0.03 * patient, np.random.default_rng(patient)
    image, regions = np.full((_SIDE, _SIDE), _AIR, np.float32), np.zeros((_SIDE, _SIDE), np.uint8)

    def ellipse(x: float, y: float, width: float, depth: float, value: int, angle: float = 0, region: int = 0) -> None:
        centre = (_SIDE / 2 + x * build, _SIDE / 2 + y * build)
        shape = (centre, (2 * width * build, 2 * depth * build), angle)
        cv2.ellipse(image, shape, value, cv2.FILLED)
        cv2.ellipse(regions, shape, region, cv2.FILLED)

    ellipse(0, 0, 112, 80, _FAT)
    ellipse(0, 0, 104, 72, _MUSCLE)
    fullness = 0.72 + 0.28 * np.sin(np.pi * (0.25 + 0.7 * height))
    for side in (-1, 1):
        for rib in np.arange(-1.2, 1.3, 0.5) + 0.5 * (3 * height % 1) - 0.25:
            ellipse(side * 96 * np.cos(rib), 65 * np.sin(rib), 3, 8, _BONE, side * np.degrees(rib) * 1.15)
        ellipse(side * 49, 2, 39 * fullness, 52 * fullness, _LUNG, -side * 12, _IN_LUNG)
        for reach, turn, radius in vessels.uniform((0.1, 0, 0.5), (0.85, 2 * np.pi, 1.7), (45, 3)):
            x, y = reach * fullness * np.cos(turn + height), reach * fullness * np.sin(turn + height)
            ellipse(side * 49 + 37 * x, 2 + 50 * y, radius, radius, _CONTRAST // 2, region=_IN_LUNG)
    if (off_centre := abs(height - 0.4 - 0.04 * patient) / 0.2) < 0.95:
        radius = (11 + patient % 3) * np.sqrt(1 - off_centre**2)
        ellipse(58 if patient % 2 else -58, 18 - 3 * patient, radius, 0.85 * radius, _MUSCLE, 40 * patient, _IN_TUMOUR)
    heart = 1 - 0.55 * height
    ellipse(8 * heart, -20, 42 * heart, 34 * heart, _FAT, 30)
    ellipse(8 * heart, -20, 38 * heart, 30 * heart, _MUSCLE, 30)
    ellipse(14 * heart, -24, 17 * heart, 14 * heart, _CONTRAST, 30)
    ellipse(-12 * heart, -24, 12, 12, _CONTRAST)
    ellipse(0, 2, 34, 7, _CONTRAST)  # the pulmonary arteries
    if shows_embolus:
        ellipse(20 if patient % 4 else -20, 2, 9, 4, _CLOT)
    ellipse(15, 22, 9, 9, _CONTRAST)
    for width, value in ((15, _BONE), (13, _MARROW)):
        ellipse(0, 40, width, width - 2, value)
    ellipse(0, 62, 3, 9, _BONE)
    ellipse(0, -67, 11, 3, _BONE)
    noise = np.random.default_rng([patient, round(height * 100)]).normal(0, 25, image.shape)
    return cv2.GaussianBlur(image + noise, (0, 0), 0.8), regions


def _dataset(hounsfield: np.ndarray, patient: int, number: int) -> Dataset:
    stored = np.rint(hounsfield + 1024).astype(np.int16)
    stored[np.hypot(*(np.indices(stored.shape) - (_SIDE - 1) / 2)) > _SIDE / 2] = _PADDING
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    names = {"StudyInstanceUID": "study", "SeriesInstanceUID": "series", "SOPInstanceUID": f"image {number}"}
    for keyword, name in {**names, "FrameOfReferenceUID": "frame"}.items():
        setattr(image, keyword, uid.generate_uid(entropy_srcs=[f"{name} of {patient}"]))
    image.SOPClassUID, image.Modality, image.ImageType = uid.CTImageStorage, "CT", ["ORIGINAL", "PRIMARY", "AXIAL"]
    image.PatientID, image.InstanceNumber = f"DEMO-{patient + 1}", number + 1
    image.ImageOrientationPatient, image.PixelSpacing = [1, 0, 0, 0, 1, 0], [_PIXEL_MM, _PIXEL_MM]
    image.ImagePositionPatient = [-180, -180, number * _GAP_MM]
    image.SamplesPerPixel, image.PhotometricInterpretation, image.Rows, image.Columns = 1, "MONOCHROME2", _SIDE, _SIDE
    image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 16, 16, 15, 1
    image.RescaleSlope, image.RescaleIntercept, image.WindowCenter, image.WindowWidth = 1, -1024, 100, 700
    image.add_new("PixelPaddingValue", "SS", _PADDING)
    stream = imagecodecs.jpeg8_encode(stored.view(np.uint16), lossless=True, predictor=1, bitspersample=16)
    image.PixelData = encapsulate([stream])
    return image
