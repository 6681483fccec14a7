"""Tunes the C library's allocator for a process that works through batches of pixels."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Reuses one batch's memory for the next. Handing it back costs a page fault for every 4 KB of pixels."""
    _set(_M_MMAP_MAX, 0)
    _set(_M_TRIM_THRESHOLD, 256 * 2**20)


def share_one_heap() -> None:
    """Lets threads that start later keep freed memory too: a heap of their own cannot hold a large block."""
    _set(_M_ARENA_MAX, 1)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
