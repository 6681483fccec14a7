"""Scanner makers' own formats, through OpenSlide."""

import errno
import os
import re
import weakref
from collections import deque
from math import ceil
from typing import Any

import numpy as np
import openslide

from imaging_io.errors import SourceError, StorageError
from imaging_io.slides.planes import MAX_TILE_PIXELS, Level, Size, whole_downsample
from imaging_io.slides.source import CONVERT, COPY_AGAIN, TileSource, positive_number, positive_pair
from imaging_io.slides.tile_codecs import shrink

# One tile cache for all slides, so that memory does not grow with the number of open handles.
_TILE_CACHE = openslide.OpenSlideCache(64 * 2**20)
# OpenSlide's messages for an undamaged file that it cannot decode, such as a CZI in JPEG XR.
_VARIANT = re.compile(r"not supported|unsupported|cannot handle|inconsistent main image", re.IGNORECASE)
_MACHINE_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ETIMEDOUT, errno.ENOTCONN)

# Closing a Hamamatsu slide waits for its thread, and crashes a forked process, which does not have that thread.
_open_sources: weakref.WeakSet["OpenSlideSource"] = weakref.WeakSet()
_never_closed: list["OpenSlideSource"] = []
os.register_at_fork(after_in_child=lambda: _never_closed.extend(_open_sources))


class OpenSlideSource(TileSource):
    reader = "openslide"

    def __init__(self, path: str) -> None:
        self._path = path
        _open_sources.add(self)
        # A handle that has failed once fails for ever, so each read borrows one and returns it only if all went well.
        self._idle: deque[openslide.OpenSlide] = deque()
        handle = self._open()
        properties = dict(handle.properties)
        sizes, stated = handle.level_dimensions, handle.level_downsamples
        self._used = [(n, stated[n]) for n in range(len(sizes)) if not _is_cheaper_from_level_0(properties, n)]
        self.levels = [
            Level(sizes[n], _tile(properties, n), whole_downsample(sizes[0], sizes[n]) or (factor, factor))
            for n, factor in self._used
        ]
        self.mpp = positive_pair(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y"))
        self.objective_power = positive_number(properties.get("openslide.objective-power"))
        whole = {"x": 0, "y": 0, "width": handle.dimensions[0], "height": handle.dimensions[1]}
        x, y, width, height = (int(properties.get(f"openslide.bounds-{name}", value)) for name, value in whole.items())
        left, top = max(x, 0), max(y, 0)
        self.bounds = left, top, min(x + width, whole["width"]) - left, min(y + height, whole["height"]) - top
        red, green, blue = bytes.fromhex(properties.get("openslide.background-color", "FFFFFF"))
        if min(red, green, blue) >= 128:  # a dark fill would pass for tissue
            self.background = red, green, blue
        self.icc_profile = handle.color_profile.tobytes() if handle.color_profile else None
        self._idle.append(handle)

    def _open(self) -> openslide.OpenSlide:
        try:
            handle = openslide.OpenSlide(self._path)
        except openslide.OpenSlideError as error:
            _raise_machine_fault(error)
            if _VARIANT.search(str(error)) and not isinstance(error, openslide.OpenSlideUnsupportedFormatError):
                raise SourceError(
                    "unsupported", f"OpenSlide cannot read this kind of file: {error}. {CONVERT}"
                ) from error
            remedy = f"{COPY_AGAIN} An MRXS, VMS or VMU slide needs its companion files beside it."
            raise SourceError("unreadable", f"OpenSlide cannot open the file: {error}. {remedy}") from error
        handle.set_cache(_TILE_CACHE)
        return handle

    def fetch(self, level: int, tiles: list[int]) -> list[Any]:
        scanned = self.stored(level).ravel()
        return [tile if scanned[tile] else None for tile in tiles]

    def stored(self, level: int) -> np.ndarray:
        """The tiles that reach the bounds. Most of an MRXS slide lies outside them, and need not be rendered."""
        found, (x, y, width, height) = self.levels[level], self.bounds or (0, 0, *self.levels[0].size)
        across, down = (side * scale for side, scale in zip(found.tile, found.downsample, strict=True))
        scanned = np.zeros(found.grid[::-1], bool)
        scanned[int(y / down) : ceil((y + height) / down), int(x / across) : ceil((x + width) / across)] = True
        return scanned

    def decode(self, level: int, fetched: Any, reduction: int, rough: bool) -> np.ndarray:
        width, height = self.levels[level].tile
        row, column = divmod(fetched, self.levels[level].grid[0])
        number, downsample = self._used[level]
        # OpenSlide divides a level-0 position by its own downsample, so this is what lands on the stored pixel.
        corner = round(column * width * downsample), round(row * height * downsample)
        try:
            handle = self._idle.pop()
        except IndexError:
            handle = self._open()
        try:
            image = handle.read_region(corner, number, (width, height))
        except openslide.OpenSlideError as error:
            _raise_machine_fault(error)
            raise
        self._idle.append(handle)
        return shrink(np.asarray(image), reduction)


def _is_cheaper_from_level_0(properties: dict[str, str], level: int) -> bool:
    """At half size, most frames of an MRXS slide lie between pixels.

    OpenSlide then blurs them into place, which takes over twice as long as reading level 0 and averaging it.
    """
    prefix = f"openslide.level[{level}]"
    is_half = round(float(properties[f"{prefix}.downsample"])) == 2
    return properties["openslide.vendor"] == "mirax" and is_half and f"{prefix}.tile-width" not in properties


def _tile(properties: dict[str, str], level: int) -> Size:
    """The stored tile where it is of a handy shape. NDPI's are ribbons, and MRXS's lie on no grid."""
    width, height = (int(properties.get(f"openslide.level[{level}].tile-{side}", 0)) for side in ("width", "height"))
    if width * height > MAX_TILE_PIXELS:  # OpenSlide aborts the process when it cannot allocate a tile
        raise SourceError("too_large", f"The header claims tiles of {width} x {height} pixels. {COPY_AGAIN}")
    return (width, height) if all(128 <= side <= 2048 and side % 8 == 0 for side in (width, height)) else (512, 512)


def _raise_machine_fault(error: openslide.OpenSlideError) -> None:
    """OpenSlide gives no errno for a failing disk, so its message has to tell."""
    if any(os.strerror(code) in str(error) for code in _MACHINE_FAULTS):
        raise StorageError(str(error)) from error
