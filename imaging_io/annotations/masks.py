"""A user's own tissue masks."""

import io
import math
from typing import BinaryIO

import numpy as np

from imaging_io import storage
from imaging_io.errors import blame_source
from imaging_io.storage import FileInfo

MASK_EXTENSIONS = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp", ".npy")
MAX_MASK_PIXELS = 80_000_000
# Of a pyramid, the largest level within this size is enough.
_AMPLE_PIXELS = 25_000_000


def read_mask(file: FileInfo) -> np.ndarray:
    """True where a mask is neither 0, black nor transparent."""
    remedy = f"Save {file.path} again as a PNG of at most {MAX_MASK_PIXELS:,} pixels, with tissue white on black."
    with blame_source("bad_mask", remedy), storage.open_read(file.path) as stream:
        name = file.path.lower()
        read = _array if name.endswith(".npy") else _tiff if name.endswith((".tif", ".tiff")) else read_picture
        stored, lossy = read(stream)
        if stored.ndim not in (2, 3) or not stored.size or (stored.ndim == 3 and stored.shape[2] > 4):
            raise ValueError(f"The mask has the shape {stored.shape}, not (height, width)")
        return _marked(np.atleast_3d(stored), lossy)


def _marked(pixels: np.ndarray, lossy: bool) -> np.ndarray:
    has_alpha = pixels.shape[2] in (2, 4)
    colours = pixels[..., :-1] if has_alpha else pixels
    floor = 127 if lossy else 0.5 if pixels.dtype.kind == "f" else 0  # JPEG leaves ripples round an edge
    mask = np.logical_or.reduce([colours[..., channel] > floor for channel in range(colours.shape[2])])
    if has_alpha and not (opaque := pixels[..., -1] > 0).all():
        return mask & opaque if mask.any() else opaque  # black drawn on a transparent ground
    if colours.shape[2] == 3 and mask.all() and (colours != colours[0, 0]).any():
        raise ValueError("The mask is a picture or a plot with no black, so all of it would count as tissue")
    return mask


def check_mask_size(pixels: int) -> None:
    if pixels > MAX_MASK_PIXELS:
        raise ValueError(f"The mask has {pixels:,} pixels")


def _array(stream: BinaryIO) -> tuple[np.ndarray, bool]:
    major, _ = np.lib.format.read_magic(stream)
    header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    check_mask_size(math.prod(header(stream)[0]))
    stream.seek(0)
    return np.load(io.BytesIO(stream.read())), False


def _tiff(stream: BinaryIO) -> tuple[np.ndarray, bool]:
    import tifffile

    with tifffile.TiffFile(stream, name="mask") as tiff:
        pages = [level.keyframe for level in tiff.series[0].levels]
        page = next((page for page in pages if page.imagewidth * page.imagelength <= _AMPLE_PIXELS), pages[-1])
        check_mask_size(page.size // min(page.samplesperpixel, 4))
        pixels = page.asarray(maxworkers=1)
        return np.moveaxis(
            pixels, 0, 2
        ) if page.axes == "SYX" else pixels, page.compression == tifffile.COMPRESSION.JPEG


def read_picture(stream: BinaryIO, keep_indices: bool = False) -> tuple[np.ndarray, bool]:
    """The upright pixels, and whether they were stored with loss."""
    from PIL import Image

    from imaging_io.exif import read_orientation, turn_upright

    image: Image.Image = Image.open(stream, formats=("PNG", "JPEG", "BMP"))
    check_mask_size(image.width * image.height)
    lossy, orientation = image.format == "JPEG", read_orientation(image)
    if image.mode == "P" and not keep_indices:
        # A palette of classes has its background at index 0, whatever the colour. A palette of greys is a picture.
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        if (palette == palette[:, :1]).all():
            image = image.convert("LA")
    return turn_upright(np.asarray(image), orientation), lossy
