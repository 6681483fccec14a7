"""Writes Hamamatsu NDPI slides, which OpenSlide opens as such."""

import re
import struct

import cv2
import numpy as np

from tests.slide_files import picture, reduced

SHORT, LONG, RATIONAL, SIGNED, FLOAT, TEXT = 3, 4, 5, 9, 11, 2
_DTYPES = {SHORT: "<u2", LONG: "<u4", RATIONAL: "<u4", SIGNED: "<i4", FLOAT: "<f4", TEXT: "u1"}
STARTS, HIGH_STARTS = 65426, 65432


def encode_ribbons(band, width, quality=92, sampling=0x111111):
    """The JPEG header of a band of rows, and the coded data of each ribbon, row by row."""
    across = width // (8 * (sampling >> 20))
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling]
    stream = cv2.imencode(".jpg", band[..., ::-1], [*options, cv2.IMWRITE_JPEG_RST_INTERVAL, across])[1].tobytes()
    body = stream.index(b"\xff\xda\x00\x0c") + 14
    return stream[:body], re.split(rb"\xff[\xd0-\xd7]", stream[body:-2])


class NdpiWriter:
    """A classic TIFF whose offsets have 64 bits: the upper halves of a directory's values follow it."""

    def __init__(self, stream, mpp, power):
        self.stream, self.mpp, self.power, self.link = stream, mpp, power, 4
        stream.write(b"II*\0" + bytes(8))

    def level(self, size, factor, header, ribbons, z=0, padding=0, change=lambda tags: None):
        """`padding` is a hole in each of the first two ribbons. `change` may alter the tags before they are written."""
        stream, start, starts = self.stream, self.stream.tell(), []
        at = header.index(b"\xff\xc0\x00\x11") + 5
        stream.write(header[:at] + struct.pack(">2H", *(n * (n <= 65500) for n in size[::-1])) + header[at + 4 :])
        for number, ribbon in enumerate(ribbons):
            starts.append(stream.tell() - start)
            stream.write(ribbon)
            if padding and number < 2:
                stream.seek(padding, 1)
            stream.write(bytes([0xFF, 0xD0 + number % 8]))
        stream.seek(-1, 1)
        stream.write(b"\xd9")
        resolution = (RATIONAL, [round(1e4 / self.mpp / abs(factor)), 1])
        tags = {256: (LONG, [size[0]]), 257: (LONG, [size[1]]), 258: (SHORT, [8] * 3), 259: (SHORT, [7])}
        tags |= {262: (SHORT, [6]), 271: (TEXT, list(b"Hamamatsu\0")), 273: (LONG, [start]), 277: (SHORT, [3])}
        tags |= {278: (LONG, [size[1]]), 279: (LONG, [stream.tell() - start]), 282: resolution, 283: resolution}
        tags |= {296: (SHORT, [3]), 530: (SHORT, [1, 1]), 65420: (SHORT, [1]), 65424: (SIGNED, [z])}
        tags[65421] = (FLOAT, [self.power / factor if factor > 0 else factor])
        if len(starts) > 1:
            tags[STARTS] = (LONG, starts)
        if starts[-1] >> 32:
            tags[HIGH_STARTS] = (LONG, [value >> 32 for value in starts])
        change(tags)
        self._directory(tags)

    def _directory(self, tags):
        stream, entries, upper = self.stream, b"", b""
        for code, (kind, values) in sorted(tags.items()):
            data = np.array(values).astype(_DTYPES[kind]).tobytes()
            if len(data) > 4:
                field = struct.pack("<Q", stream.tell())
                stream.write(data)
            else:
                field = struct.pack("<Q", values[0]) if kind == LONG else data.ljust(8, b"\0")
            entries += struct.pack("<HHI", code, kind, len(values) // (2 if kind == RATIONAL else 1)) + field[:4]
            upper += field[4:]
        at = stream.tell()
        stream.seek(self.link)
        stream.write(struct.pack("<Q", at))
        stream.seek(at)
        stream.write(struct.pack("<H", len(tags)) + entries + bytes(8) + upper)
        self.link = at + 2 + len(entries)


def write_ndpi(path, planes=None, *, mpp=0.25, ribbon=256, sampling=0x111111, **base):
    """`planes` maps each Z to its pixels. The smallest level has no restart markers. `base` is for level 0."""
    planes = planes or {0: picture(768, 416)}
    with open(path, "wb") as stream:
        writer = NdpiWriter(stream, mpp, 40)
        for factor, width in (1, ribbon), (4, ribbon // 4), (16, 0):
            for z, pixels in planes.items():
                level = reduced(pixels, factor)
                coded = encode_ribbons(level, width, sampling=sampling)
                writer.level(level.shape[1::-1], factor, *coded, z=z, **(base if factor == 1 else {}))
        writer.level((96, 48), -1, *encode_ribbons(np.full((48, 96, 3), (0, 200, 0), np.uint8), 0))
    return str(path)
