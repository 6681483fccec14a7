"""The pixels of a DICOM Segmentation, a few frames at a time."""

import copy
import itertools
import zlib
from collections.abc import Iterator

import numpy as np

from imaging_io import storage
from imaging_io.dicom.codecs import NATIVE_SYNTAXES, is_supported
from imaging_io.dicom.frames import PixelFormat
from imaging_io.dicom.items import MAX_ITEMS, Walker, too_many
from imaging_io.dicom.pixels import decode_frame, frame_starts
from imaging_io.storage import FileInfo

MAX_FRAME_PIXELS = 1 << 26
MAX_PIXELS = 1 << 35  # of all frames
_FRAMES_A_READ = 32


class SegFrames:
    """`is_inflated` says that the walker has the whole data set, which the file holds deflated."""

    def __init__(self, file: FileInfo, walker: Walker, syntax: str, is_inflated: bool) -> None:
        top = walker.top
        self.count = int(top.numbers("NumberOfFrames")[0]) if top.code("NumberOfFrames") else 1
        self.shape = rows, columns = top.word("Rows") or 0, top.word("Columns") or 0
        self._bits, pixels = top.word("BitsAllocated") or 0, rows * columns
        for what, count, limit in (
            ("frames", self.count, MAX_ITEMS),
            ("pixels in a frame", pixels, MAX_FRAME_PIXELS),
            ("pixels", self.count * pixels, MAX_PIXELS),
        ):
            if count > limit:
                raise too_many(what, limit)
        if walker.pixels is None:
            raise EOFError
        if self._bits not in (1, 8, 16) or self.count < 1 or not pixels or not is_supported(syntax):
            raise ValueError("Its frames' size, bits or transfer syntax cannot be read")
        self._path, self._data = file.path, walker.data if is_inflated else None
        self._format = PixelFormat(syntax, rows, columns, max(self._bits, 8), self._bits, 0, False)
        self.dtype, (start, length) = self._format.dtype, walker.pixels
        if syntax in NATIVE_SYNTAXES:
            # Binary frames are not padded, so one may end within a byte (PS3.5 8.1.1).
            bits = [8 * start + number * pixels * self._bits for number in range(self.count + 1)]
            spans = [(at // 8, -(-end // 8) - at // 8) for at, end in itertools.pairwise(bits)]
            if sum(spans[-1]) > min(start + length, len(walker.data) if is_inflated else file.size):
                raise EOFError
        else:
            with storage.open_read(file.path) as stream:
                starts = frame_starts(stream, start, self.count)
            spans = [(at, end - at) for at, end in itertools.pairwise([*starts, file.size])]
        self._spans = dict(enumerate(spans))
        self._packed: dict[tuple[int, int], bytes] = {}

    def only(self, numbers: np.ndarray) -> "SegFrames":
        part = copy.copy(self)
        part._spans = {number: self._spans[number] for number in numbers.tolist()}
        if self._data is not None:  # a deflated file has no ranges to read, so the frames themselves travel
            spans = list(part._spans.values())
            part._data, part._packed = None, dict(zip(spans, map(zlib.compress, self._bytes(spans)), strict=True))
        return part

    def read(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        rows, columns = self.shape
        for at in range(0, len(numbers), _FRAMES_A_READ):
            some = numbers[at : at + _FRAMES_A_READ].tolist()
            for number, data in zip(some, self._bytes([self._spans[number] for number in some]), strict=True):
                if self._bits == 1 and self._format.syntax in NATIVE_SYNTAXES:
                    bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
                    yield bits[number * rows * columns % 8 :][: rows * columns].reshape(self.shape)
                else:
                    yield decode_frame(data, self._format).astype(self.dtype, copy=False)

    def _bytes(self, spans: list[tuple[int, int]]) -> list[bytes]:
        if self._packed:
            return [zlib.decompress(self._packed[span]) for span in spans]
        if self._data is None:
            return storage.read_ranges(self._path, spans)
        return [self._data[at : at + length] for at, length in spans]
