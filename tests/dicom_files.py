"""Small DICOM files, written by pydicom."""

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from imaging_io import storage
from imaging_io.dicom.header import Selection, read_header
from imaging_io.dicom.pixels import read_stored

LOSSLESS = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
]


def noise(seed=0, shape=(16, 16), low=0, high=2000, dtype=np.int16):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def compress(pixels, syntax):
    unsigned = pixels.view(f"u{pixels.itemsize}")
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1):
        predictor = 1 if syntax == uid.JPEGLosslessSV1 else 6
        return imagecodecs.jpeg8_encode(unsigned, lossless=True, predictor=predictor, bitspersample=8 * pixels.itemsize)
    if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit):
        return imagecodecs.jpeg8_encode(unsigned, level=100)
    if syntax == uid.JPEGLSLossless:
        return imagecodecs.jpegls_encode(unsigned)
    if syntax == uid.JPEG2000Lossless:
        return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True)
    return imagecodecs.htj2k_encode(pixels, reversible=True)


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def write_dicom(path, pixels, syntax=uid.ExplicitVRLittleEndian, *, z=0, streams=None, packing=None, **elements):
    """A CT image of one frame or several. An element may be given as None, to leave it out, or as (VR, value)."""
    frames = pixels.reshape(-1, *pixels.shape[-2:])
    bits = 8 * pixels.itemsize
    defaults = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(entropy_srcs=[path.parent.name, path.name]),
        "StudyInstanceUID": "1.2.1",
        "SeriesInstanceUID": "1.2.1.1",
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientName": "Secret^Name",
        "PatientID": "SECRET-1",
        "ImagePositionPatient": [0, 0, z],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [1, 1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "NumberOfFrames": len(frames) if pixels.ndim == 3 else None,
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": (elements.get("BitsStored") or bits) - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    image = Dataset()
    image.file_meta = FileMetaDataset()
    for keyword, value in (defaults | elements).items():
        if isinstance(value, tuple):
            image.add_new(keyword, *value)
        elif value is not None:
            setattr(image, keyword, value)
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax == uid.RLELossless else syntax
    image.file_meta.MediaStorageSOPClassUID = image.get("SOPClassUID") or uid.CTImageStorage
    image.file_meta.MediaStorageSOPInstanceUID = defaults["SOPInstanceUID"]
    if syntax.is_compressed and syntax != uid.RLELossless:
        encapsulated = encapsulate(streams or [compress(frame, syntax) for frame in frames], **(packing or {}))
        image.add_new("PixelData", "OB", encapsulated)
    else:
        image.add_new("PixelData", "OW", (frames if syntax.is_little_endian else frames.byteswap()).tobytes())
    if syntax == uid.RLELossless:
        image.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, image, enforce_file_format=True)
    return path


def write_series(folder, number, slices=4, shape=(16, 16), **elements):
    """One patient's series. Slice n is `noise(100 * number + n)`, named NUMBER-n.dcm, with UID 1.3.NUMBER.n."""
    ids = {"StudyInstanceUID": f"1.2.{number}", "SeriesInstanceUID": f"1.2.{number}.1", "PatientID": f"SECRET-{number}"}
    return [
        write_dicom(
            folder / f"series{number}" / f"{number}-{n}.dcm",
            noise(100 * number + n, shape),
            **{"z": 2 * n, "SOPInstanceUID": f"1.3.{number}.{n}", **ids, **elements},
        )
        for n in range(slices)
    ]


def frames_of(path, **selection):
    return read_header(storage.stat(str(path)), Selection(**selection))


def stored_values(path, **selection):
    """(frames, rows, columns)."""
    frames = frames_of(path, **selection)
    format = frames[0].instance.format
    values = np.empty((len(frames), format.rows, format.columns), format.dtype)
    read_stored(frames, values)
    return values
