"""Encodes RGB samples as libjpeg does, byte for byte, in half the time. The header and its tables are libjpeg's own."""

import functools
from collections.abc import Callable

import numpy as np

from imaging_io.compiled.jpeg.header import header_of, read_baseline
from imaging_io.compiled.jpeg.layout import ENCODER_SLACK, LARGEST_STEP, LARGEST_VALUE, RECIPROCAL_BITS
from imaging_io.compiled.loading import Compiled

Library = Callable[[np.ndarray], bytes]

encoder = Compiled("jpeg.encoder", patience=7_000)  # about two seconds' work for the library


def encode_like(library: Library, pixels: np.ndarray) -> bytes | None:
    """What the library gives for contiguous pixels, or None. It must keep chroma whole, and use the standard codes."""
    height, width, channels = pixels.shape
    if channels != 3 or height % 8 or width % 16 or not encoder.is_ready():
        return None
    header, words, divisors = _tables(library, pixels.shape)
    out = np.empty(pixels.size + ENCODER_SLACK, np.uint8)
    size = encoder.call("encode", pixels, height, width, words, divisors, out, pixels.size)
    return b"".join([header, out[:size].data, b"\xff\xd9"]) if size else None


@functools.lru_cache(maxsize=4)
def _tables(library: Library, shape: tuple[int, ...]) -> tuple[bytes, np.ndarray, np.ndarray]:
    header = header_of(library(np.zeros(shape, np.uint8)))
    frame = read_baseline(header)
    assert frame and frame.is_ycbcr and frame.luma_blocks == 1 and max(frame.quantisers) <= LARGEST_STEP
    steps = 8 * np.frombuffer(frame.quantisers, np.uint8).astype(np.int32).reshape(3, 64)  # the DCT gives 8 times
    return header, _words(frame.codes), np.hstack([steps // 2, -(-(1 << RECIPROCAL_BITS) // steps)])


@functools.cache
def _words(codes: tuple[bytes, ...]) -> np.ndarray:
    """For luma's DC and AC and then chroma's, each value, and each run of zeros: the bits, and then 5 of length."""
    values = np.arange(-LARGEST_VALUE, LARGEST_VALUE)[:, None]
    sizes = np.frexp(values)[1]
    symbols, bits = np.arange(16) << 4 | sizes, (values - (values < 0)) & (1 << sizes) - 1
    words = np.zeros((4, 256), np.int64)
    for of_symbols, code in zip(words, codes, strict=False):
        lengths = np.repeat(np.arange(1, 17), list(code[:16]))
        spans = 1 << 16 - lengths
        of_symbols[list(code[16:])] = (spans.cumsum() - spans) // spans << 5 | lengths  # annex C
    words = words[:, symbols]
    return np.ascontiguousarray((words >> 5 << sizes | bits) << 5 | (words & 31) + sizes, np.int32)
