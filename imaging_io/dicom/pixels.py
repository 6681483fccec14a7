"""Where each frame's pixel data lies, and its stored values: one ranged read, then the codec."""

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
from pydicom import encaps, uid

from imaging_io import storage
from imaging_io.content import changed
from imaging_io.dicom.codecs import END_OF_IMAGE, NATIVE_SYNTAXES, decompress, truncated
from imaging_io.dicom.fragments import split_fragments
from imaging_io.dicom.frames import Frame, Instance, PixelFormat
from imaging_io.dicom.parsing import UNDEFINED_LENGTH, DataSet, Inflated, read_meta
from imaging_io.errors import SourceError, blame_source
from imaging_io.storage.probes import Probe

_READ_BYTES = 16 * 2**20  # of a multi-frame file at a time
_REMEDY = "Copy or export the file again."


def locate_frames(stream: BinaryIO, data: DataSet, instance: Instance) -> list[tuple[int, int]]:
    """The offset and length of each frame. A single frame's pixel data is not touched."""
    start, size = data.pixel_offset, instance.format.frame_bytes
    if (data.syntax in NATIVE_SYNTAXES) == (data.pixel_length == UNDEFINED_LENGTH):
        raise SourceError("bad_header", f"Its pixel data is not in the transfer syntax that it names. {_REMEDY}")
    if data.syntax in NATIVE_SYNTAXES:
        spare = (data.pixel_length or 0) - size * instance.frames
        if spare < 0:
            raise truncated()
        # A row too many, unless it is padding, means that a size in the header is wrong: the image would be scrambled.
        is_excess = spare >= max(size // instance.format.rows, 2)
        if is_excess and stream.seek(start + size * instance.frames) and any(stream.read(min(spare, _READ_BYTES))):
            raise SourceError("bad_header", f"It holds {spare} more bytes of pixels than its header says. {_REMEDY}")
        return [(start + number * size, size) for number in range(instance.frames)]
    starts = [start] if instance.frames == 1 else frame_starts(stream, start, instance.frames)
    return [(at, end - at) for at, end in itertools.pairwise([*starts, instance.file.size])]


def frame_starts(stream: BinaryIO, start: int, count: int) -> list[int]:
    """PS3.5 A.4: a frame is one fragment, or several, which the offset table or an end marker tells apart."""
    stream.seek(start)
    table = encaps.parse_basic_offsets(stream)
    first = stream.tell()
    if len(table) == count:
        return [first + offset for offset in table]
    _, starts = encaps.parse_fragments(stream)
    if len(starts) > count:
        ends = [at for at in starts[1:] if stream.seek(at - 4) and END_OF_IMAGE in stream.read(4)]
        starts = [first, *ends]
    if len(starts) != count:
        raise truncated()
    return starts


def read_encoded(frames: Sequence[Frame]) -> Iterator[bytes | memoryview]:
    """The pixel data of some frames of one file, as stored. Their places hold only while the header is the same."""
    instance, path = frames[0].instance, frames[0].path
    if instance.format.syntax == uid.DeflatedExplicitVRLittleEndian:
        whole = storage.read_bytes(path)
        _check_header(instance, whole[: instance.header.length])
        stream = io.BytesIO(whole)
        read_meta(stream)
        inflated = Inflated(stream)
        for frame in frames:
            inflated.seek(frame.offset)
            yield inflated.read(frame.length)
        return
    step = max(1, _READ_BYTES // instance.format.frame_bytes)
    for at in range(0, len(frames), step):
        ranges = [(frame.offset, frame.length) for frame in frames[at : at + step]]
        is_last = at + step >= len(frames)
        # The header comes last, so that a change during the read shows too.
        found = storage.view_ranges(path, [*ranges, instance.header[:2]] if is_last else ranges)
        if is_last:
            *found, header = found
            _check_header(instance, header)
        if any(len(data) < length <= instance.file.size - at for data, (at, length) in zip(found, ranges, strict=True)):
            raise changed("it has become shorter")
        yield from found


def _check_header(instance: Instance, data: bytes | memoryview) -> None:
    if Probe.of(0, data) != instance.header:
        raise changed("its header differs")


def read_stored(frames: Sequence[Frame], outs: Sequence[np.ndarray]) -> None:
    """Fills `outs` with the stored values of some frames of one file. Raises SourceError for a bad file."""
    format = frames[0].instance.format
    with blame_source("bad_pixels", _REMEDY):
        for data, out in zip(read_encoded(frames), outs, strict=True):
            _keep_stored_bits(decode_frame(data, format), format, out)


def decode_frame(data: bytes | memoryview, format: PixelFormat) -> np.ndarray:
    if format.syntax not in NATIVE_SYNTAXES:
        return decompress(_join_fragments(data), format)
    if len(data) < format.frame_bytes:
        raise truncated()
    dtype = format.dtype.newbyteorder(">") if format.syntax == uid.ExplicitVRBigEndian else format.dtype
    return np.frombuffer(data, dtype).reshape(format.rows, format.columns)


def _join_fragments(data: bytes | memoryview) -> bytes:
    try:
        fragments = split_fragments(data)
    except EOFError:
        raise truncated() from None
    # A single frame's range begins with the offset table, which is empty or starts with 0, as no stream does.
    if fragments and not any(fragments[0][:4]):
        del fragments[0]
    if not fragments:
        raise truncated()
    return b"".join(fragments)


def _keep_stored_bits(decoded: np.ndarray, format: PixelFormat, out: np.ndarray) -> None:
    """Drops what lies in the unused bits and extends the sign, by the header, whatever the stream declares."""
    if decoded.itemsize > format.dtype.itemsize:
        raise ValueError(f"The stream holds {decoded.itemsize * 8}-bit values, the header {format.bits_allocated}-bit")
    same = decoded.dtype.isnative and decoded.itemsize == format.dtype.itemsize
    values = decoded.view(format.dtype) if same else decoded.astype(format.dtype)
    unused = format.bits_allocated - format.bits_stored
    if not unused:
        out[...] = values
    elif not format.signed and not format.low_bit:
        np.bitwise_and(values, (1 << format.bits_stored) - 1, out=out)
    else:
        low_bit = format.low_bit if format.syntax in NATIVE_SYNTAXES or format.syntax == uid.RLELossless else 0
        np.right_shift(values << (unused - low_bit), unused, out=out)
