"""Large inputs for benchmarks/dicom.py, made of real slices with their real headers and laid out as RSNA's are."""

import hashlib
import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

from tests.dicom_files import compress

SERIES_SLICES = 250
_SOURCES = ("abdomen_crlm_1004", "chest_lungpetctdx_A0002", "head_tilt_ge", "totalseg_example")
_FLAGS = ["pe_present_on_image", "negative_exam_for_pe", *(f"flag_{number}" for number in range(12))]
# Stand-ins, which are replaced in the file's bytes, since pydicom takes milliseconds to write a file.
_STUDY, _SERIES, _IMAGE, _HEIGHT = "111222333401", "111222333402", "111222333403", "-9876.54"


def real_slices(data: Path, syntax: uid.UID, side: int = 512) -> list[list[bytes]]:
    """Each real series as files with stand-ins."""
    folders = (data / "dicom" / "series" / name for name in _SOURCES)
    return [[_template(path, syntax, side) for path in sorted(f.iterdir()) if path.is_file()] for f in folders]


def _template(path: Path, syntax: uid.UID, side: int) -> bytes:
    image = pydicom.dcmread(path)
    pixels = np.ascontiguousarray(image.pixel_array[:: 512 // side, :: 512 // side])
    image.Rows = image.Columns = side
    image.SOPClassUID, image.PatientID = uid.CTImageStorage, ""
    image.StudyInstanceUID, image.SeriesInstanceUID, image.SOPInstanceUID = _STUDY, _SERIES, _IMAGE
    image.ImagePositionPatient, image.ImageOrientationPatient = [-200, -200, _HEIGHT], [1, 0, 0, 0, 1, 0]
    del image.PixelData
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax == uid.RLELossless else syntax
    if image.file_meta.TransferSyntaxUID.is_compressed:
        image.add_new("PixelData", "OB", encapsulate([compress(pixels, syntax)]))
    else:
        image.add_new("PixelData", "OW", pixels.tobytes())
    if syntax == uid.RLELossless:
        image.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
    image.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def _uids(number: int, series_slices: int) -> list[str]:
    names = (f"study {number // series_slices}", f"series {number // series_slices}", f"image {number}")
    return [hashlib.blake2b(name.encode(), digest_size=6).hexdigest() for name in names]


def write_scans(
    folder: Path, templates: Sequence[Sequence[bytes]], count: int, series_slices: int = SERIES_SLICES
) -> Path:
    for number in range(count):
        study, series, image = uids = _uids(number, series_slices)
        source = templates[number // series_slices % len(templates)]
        data = source[number % len(source)]
        values = [*uids, f"{number % series_slices * 1.25:08.2f}"]
        for stand_in, value in zip((_STUDY, _SERIES, _IMAGE, _HEIGHT), values, strict=True):
            data = data.replace(stand_in.encode(), value.encode())
        (folder / study / series).mkdir(parents=True, exist_ok=True)
        (folder / study / series / f"{image}.dcm").write_bytes(data)
    return folder


def write_labels(path: Path, rows: int) -> Path:
    """One slice in 20 is positive."""
    others = ",0" * (len(_FLAGS) - 1)
    lines = (f"{','.join(_uids(number, SERIES_SLICES))},{int(number % 20 == 0)}{others}\n" for number in range(rows))
    with path.open("w") as stream:
        header = f"StudyInstanceUID,SeriesInstanceUID,SOPInstanceUID,{','.join(_FLAGS)}\n"
        stream.writelines(itertools.chain([header], lines))
    return path
