"""Codes a tile in JPEG 2000 as Aperio does at its usual quality of 70: the 9/7 wavelet, five halvings, one layer."""

import io
import struct

import cv2
import numpy as np
from PIL import Image

_START_OF_TILE, _START_OF_DATA, _END = b"\xff\x90\x00\x0a", b"\xff\x93", b"\xff\xd9"


def rgb(tile: np.ndarray) -> bytes:
    """Compression 33005, "J2K/KDU", which holds each tile to 1.71 bits a pixel."""
    return _encode(tile, mct=1, quality_layers=[14])


def ycbcr(tile: np.ndarray) -> bytes:
    """Compression 33003, "J2K/YUV16", with chroma at half width. Tissue takes about 1.5 bits a pixel.

    No encoder at hand subsamples, so the components are coded apart and their packets interleaved.
    """
    planes = cv2.cvtColor(tile, cv2.COLOR_RGB2YCrCb)
    chroma = cv2.resize(planes, None, fx=0.5, fy=1, interpolation=cv2.INTER_AREA)
    components = planes[..., 0], chroma[..., 2], chroma[..., 1]
    streams = [_encode(each, quality_mode="dB", quality_layers=[41], plt=True) for each in components]
    data = b"".join(packet for packets in zip(*map(_packets, streams), strict=True) for packet in packets)
    header = streams[0][: streams[0].index(_START_OF_TILE)]
    sampling = bytes([7, 1, 1, 7, 2, 1, 7, 2, 1])  # for each component, its bits less one and its steps in x and y
    header = header[:4] + struct.pack(">H", 47) + header[6:40] + struct.pack(">H", 3) + sampling + header[45:]
    return header + _START_OF_TILE + struct.pack(">HIBB", 0, 14 + len(data), 0, 1) + _START_OF_DATA + data + _END


def _encode(pixels: np.ndarray, **options: object) -> bytes:
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG2000", no_jp2=True, irreversible=True, **options)
    return stream.getvalue()


def _packets(stream: bytes) -> list[bytes]:
    """One for each resolution. A PLT segment lists their lengths, at seven bits a byte (T.800, A.7.3)."""
    listing = stream.index(_START_OF_TILE) + 12
    end = listing + 2 + int.from_bytes(stream[listing + 2 : listing + 4])
    packets, at, length = [], end + len(_START_OF_DATA), 0
    for byte in stream[listing + 5 : end]:
        length = length << 7 | byte & 0x7F
        if byte < 0x80:
            packets.append(stream[at : at + length])
            at, length = at + length, 0
    return packets
