"""The CRC-32C of pieces laid end to end, from the pieces' own, so that no byte is read twice for it."""

import functools

import numpy as np

from imaging_io.storage.probes import crc32c

_BITS = 1 << np.arange(32, dtype=np.uint32)
# A checksum is a polynomial whose highest bit stands for x^0. Each byte that follows multiplies it by x^8.
_ONE, _X8, _MODULUS = 1 << 31, 1 << 23, 0x82F63B78
_FEW_BYTES = 2**18  # read again sooner than a multiplication is done


def continued_crc32c(crc: int, data: bytes | memoryview, own: int) -> int:
    """`crc32c(data, crc)`, where `own` is `crc32c(data)`."""
    return crc32c(data, crc) if len(data) < _FEW_BYTES else _product(crc, _factor(len(data))) ^ own


def joined_crc32c(checksums: np.ndarray, length: int) -> int:
    """For one or more pieces of `length` bytes each."""
    # Zeros in front, up to a power of two, change nothing: a checksum of 0 adds nothing to those after it.
    joined = np.zeros(1 << (len(checksums) - 1).bit_length(), "<u4")
    joined[-len(checksums) :] = checksums
    doublings = 0
    while len(joined) > 1:
        joined = _moved(joined[::2], _table(length, doublings)) ^ joined[1::2]
        doublings += 1
    return int(joined[0])


def _moved(checksums: np.ndarray, table: np.ndarray) -> np.ndarray:
    """What each checksum adds to that of a longer message. CRC is linear, so each byte of it acts alone."""
    a, b, c, d = checksums.astype("<u4").view(np.uint8).reshape(-1, 4).T
    return table[0].take(a) ^ table[1].take(b) ^ table[2].take(c) ^ table[3].take(d)


@functools.lru_cache(maxsize=256)
def _table(length: int, doublings: int) -> np.ndarray:
    """For `_moved`, by byte and value, where `length << doublings` bytes follow."""
    if doublings:
        half = _table(length, doublings - 1)
        return _moved(half.ravel(), half).reshape(half.shape)
    by_bit = np.array([_product(bit, _factor(length)) for bit in _BITS.tolist()], np.uint32)
    has_bit = (np.arange(256)[:, None] & _BITS[:8]) != 0
    return np.bitwise_xor.reduce(by_bit.reshape(4, 1, 8) * has_bit, axis=-1)


@functools.lru_cache(maxsize=256)
def _factor(length: int) -> int:
    """What a checksum is multiplied by where so many bytes follow."""
    if not length:
        return _ONE
    half = _factor(length // 2)
    return _product(_product(half, half), _X8 if length % 2 else _ONE)


def _product(one: int, other: int) -> int:
    product = 0
    for bit in f"{one:032b}":
        if bit == "1":
            product ^= other
        other = other >> 1 ^ _MODULUS if other & 1 else other >> 1
    return product
