"""What a DICOM job would cost if it only parsed each file and called the codecs."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import generate_frames

from benchmarks.measure import least_ms
from imaging_io import open_dataset
from imaging_io.compiled.jpeg.decoding import decode_lossless
from imaging_io.dataset.encodings import encode_image

_TIMED = 200
_DECODERS = {
    uid.RLELossless: lambda data: imagecodecs.dicomrle_decode(data, np.int16),
    uid.JPEGLosslessSV1: decode_lossless,
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_decode,
    uid.HTJ2KLossless: imagecodecs.jpeg2k_decode,
}


def floor_ms(scans: Path, output: Path) -> float:
    """CPU time a slice."""
    files, dataset = sorted(scans.rglob("*.dcm")), open_dataset(output)
    images = [record["image"] for record in dataset[:: max(1, len(dataset) // _TIMED)]]
    encoding = least_ms(lambda image: encode_image(image, dataset.features["image"].encoding), images)
    return least_ms(_read, files[:: max(1, len(files) // _TIMED)]) + encoding * len(dataset) / len(files)


def _read(path: Path) -> None:
    image = pydicom.dcmread(path)
    if decode := _DECODERS.get(image.file_meta.TransferSyntaxUID):
        decode(next(generate_frames(image.PixelData, number_of_frames=1)))
