"""Memory for compiled code to be caught stepping out of."""

import ctypes
import mmap

import numpy as np


def fenced(shape, dtype, at_the_end=True):
    """An array between two pages that kill the process if touched. It is flush with the second, or else the first."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in memory, memory[page + room :]:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0)
    return memory[page + at_the_end * (room - size) :][:size].view(dtype).reshape(shape)
