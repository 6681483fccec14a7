"""JPEG 2000 tiles: by our compiled decoder as scanners write them, else by OpenJPEG. Sections are ITU-T T.800's."""

import io
import re
import struct

import cv2
import numpy as np

from imaging_io.compiled.jpeg2000.plan import DecodingPlan, plan_for
from imaging_io.slides.planes import Size
from imaging_io.slides.tile_codecs import END_OF_IMAGE, Decoder, check_size, portable, shrink, ycbcr_to_rgb

_START_OF_CODESTREAM, _START_OF_TILE, _START_OF_DATA = b"\xff\x4f\xff\x51", b"\xff\x90\x00\x0a", b"\xff\x93"
_SIZ, _COD, _QCD, _QCC, _COMMENT = b"\xff\x51", b"\xff\x52", b"\xff\x5c", b"\xff\x5d", b"\xff\x64"
# Any marker but SOP and EPH, unless it is in fact the packet counter that follows an SOP.
_STRAY_MARKER = re.compile(rb"\xff(?<!\x91\x00\x04\xff)(?<!\x91\x00\x04.\xff)[\x90\x93-\xff]", re.DOTALL)
_LAYERS_FIRST, _RESOLUTIONS_FIRST = 0, (1, 2)  # orders of packets: LRCP; RLCP and RPCL
# A pixel of the half resolution is centred on the first of the two that it stands for, and not between them. These
# filters move it there. They were fitted by least squares to the mean of the full pixels, on scans of H&E.
_CENTRING = {  # the taps, and what is added
    0: (np.array([0.018, -0.098, 0.853, 0.289, -0.062], np.float32), 0.0),  # the 9/7 wavelet
    1: (np.array([0.023, -0.045, 0.764, 0.285, -0.027], np.float32), -0.55),  # 5/3, whose steps round upwards
}


@portable
def jpeg2000_decoder(tile: Size, ycbcr: bool) -> Decoder:
    """`ycbcr` says that the container calls the components Y, Cb and Cr. A stream's own colour transform beats it.

    Only a rough reduction leaves out any of the stream: its faintest bit planes, or its finest resolutions.
    """
    import imagecodecs

    def decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
        start = data.index(_START_OF_CODESTREAM)
        right, bottom, left, top = struct.unpack_from(">4I", data, start + 8)  # the SIZ segment, A.5.1
        check_size(right - left, bottom - top, tile)
        _check_codestream(data, start)
        # The library rounds Y, Cb and Cr before it converts them. Unless averaged, ours could be two levels away.
        is_ours = has_colour_transform(data) if reduction == 1 else reduction == 2 or not rough
        halved = rough and reduction == 2
        if is_ours and (plain := _planned(data, ycbcr, halved)):
            if (pixels := DecodingPlan.decode(*plain)) is not None:
                return shrink(pixels[: bottom >> halved, : right >> halved], reduction >> halved)
            rough = False  # the library sees such damage only if it reads every packet
        pixels = _low_resolution(data, reduction) if rough and reduction > 1 and not (left or top) else None
        if pixels is None:
            pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(data))
        else:
            pixels, reduction = _centred(pixels, data) if reduction == 2 else pixels, 1
        # The libraries convert by themselves when the chroma is subsampled, or a JP2 box names the colour space.
        if ycbcr and start == 0 and data[46:48] == b"\1\1" and not has_colour_transform(data):
            pixels = ycbcr_to_rgb(pixels)
        return shrink(pixels, reduction)

    return decode


@portable
def from_half_resolution(decoder: Decoder) -> Decoder:
    """Makes every reduction from the rough one by half, which spares decoding the detail that matters least."""

    def decode(data: bytes, reduction: int, rough: bool) -> np.ndarray:
        if rough or reduction == 1:
            return decoder(data, reduction, rough)
        return shrink(decoder(data, 2, True), reduction // 2)

    return decode


def has_colour_transform(data: bytes) -> bool:
    """Whether a JPEG 2000 decoder will turn the components into RGB itself (A.6.1)."""
    return _coding_style(data)[8:9] == b"\1"


def _main_header(data: bytes) -> list[bytes]:
    """The segments before the first tile, each with its marker and length."""
    segments, at = [], data.find(_START_OF_CODESTREAM) + 2
    while at < len(data) and not data.startswith(_START_OF_TILE, at):
        segments.append(data[at : at + 2 + int.from_bytes(data[at + 2 : at + 4])])
        at += len(segments[-1])
    return segments


def _coding_style(data: bytes) -> bytes:
    return next((segment for segment in _main_header(data) if segment.startswith(_COD)), b"")


def _check_codestream(data: bytes, start: int) -> None:
    """JPEG 2000 has no checksum, and decodes almost anything. These are the signs of damage that it does show."""
    body = data.index(_START_OF_DATA, data.index(_START_OF_TILE, start) + 12)
    end = data.rindex(END_OF_IMAGE)
    if len(data) - end > 32 or data.find(bytes(512), body, end) >= 0:
        raise ValueError("A JPEG 2000 tile is cut, or partly blanked")
    # Coded data never holds a marker (A.1), but for SOP and EPH. The header of a next tile part may.
    marker = _STRAY_MARKER.search(data, body + 2, end)
    if marker and not data.startswith(_START_OF_TILE, marker.start()):
        raise ValueError("A JPEG 2000 tile is corrupt")


def _planned(data: bytes, ycbcr: bool, halved: bool) -> tuple[DecodingPlan, bytes] | None:
    """The compiled decoder's plan, and the packets. Whether it takes a stream depends on the bytes alone."""
    header = _main_header(data)
    first_tile, end = 2 + sum(map(len, header)), data.rindex(END_OF_IMAGE)
    settings = tuple(sorted(segment for segment in header if not segment.startswith(_COMMENT)))
    if not data.startswith(_START_OF_CODESTREAM) or [segment[:2] for segment in settings] != [_SIZ, _COD, _QCD]:
        return None
    whole_tile = _START_OF_TILE + struct.pack(">HIB", 0, max(end - first_tile, 0), 0)  # in its first part (A.4.2)
    starts = tuple(whole_tile + parts + _START_OF_DATA for parts in (b"\0", b"\1"))  # an unstated number, or one
    if not data.startswith(starts, first_tile):
        return None
    plan = plan_for(settings, ycbcr, halved)
    return (plan, data[first_tile + len(starts[0]) : end]) if plan else None


def _low_resolution(data: bytes, reduction: int) -> np.ndarray | None:
    """None where no library can give it, as when the stream has too few resolutions."""
    import imagecodecs

    halvings = reduction.bit_length() - 1
    if smaller := _without_finest(data, halvings):
        return np.atleast_3d(imagecodecs.jpeg2k_decode(smaller))
    from PIL import Jpeg2KImagePlugin

    try:
        image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data))
        image.reduce = halvings
        image.load()
    except (OSError, ValueError, SyntaxError):
        return None
    return np.atleast_3d(np.asarray(image))


def _without_finest(data: bytes, halvings: int) -> bytes | None:
    """The stream under a header that leaves out its finest resolutions. None unless their packets come last.

    imagecodecs cannot be asked for a lower resolution. It is a fifth faster than Pillow, which can.
    """
    header = _main_header(data)
    first_tile = 2 + sum(map(len, header))
    is_plain = (
        data.startswith(_START_OF_CODESTREAM)
        and data.startswith(_START_OF_DATA, first_tile + 12)  # the tile has no settings of its own
        and all(segment.startswith((_SIZ, _COD, _QCD, _QCC, _COMMENT)) for segment in header)
    )
    if not is_plain:
        return None
    size, style = header[0], _coding_style(data)
    width, height, _, _, tile_width, tile_height, *tile_corner = struct.unpack_from(">8I", size, 6)
    has_precincts, order, layers, levels = style[4] & 1, style[5], int.from_bytes(style[6:8]), style[9]
    finest_last = order in _RESOLUTIONS_FIRST or (order == _LAYERS_FIRST and layers == 1)
    if not finest_last or levels < halvings or tile_width < width or tile_height < height or any(tile_corner):
        return None
    sides = -(-width >> halvings), -(-height >> halvings)
    kept = style[4:9] + bytes([levels - halvings]) + style[10 : len(style) - halvings * has_precincts]
    changed = {
        size: size[:6] + struct.pack(">8I", *sides, 0, 0, *sides, 0, 0) + size[38:],
        style: _COD + struct.pack(">H", 2 + len(kept)) + kept,
    }
    return b"".join([data[:2], *(changed.get(segment, segment) for segment in header), data[first_tile:]])


def _centred(half: np.ndarray, data: bytes) -> np.ndarray:
    """Past a tile's edges the encoder mirrored the full pixels (F.3.7). Mirroring these alike leaves no seam."""
    taps, offset = _CENTRING[_coding_style(data)[13]]
    padded = cv2.copyMakeBorder(half, 0, 2, 0, 2, cv2.BORDER_REFLECT)
    moved = cv2.sepFilter2D(padded, -1, taps, taps, delta=offset, borderType=cv2.BORDER_REFLECT_101)
    return np.atleast_3d(moved)[:-2, :-2]
