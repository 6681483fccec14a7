"""Leaves the shapes of a large annotation file in the work folder, so that the job parses it only once."""

import io
import json
from collections.abc import Sequence

import numpy as np
import shapely

from imaging_io import storage
from imaging_io.annotations.shape import NO_AREA, Shape
from imaging_io.storage import FileInfo
from transforms.core.run import digest

_PARSED_AGAIN_BYTES = 2**20  # costs less than writing and fetching another file


def park_shapes(shapes: Sequence[Shape], file: FileInfo, folder: str) -> None:
    if not (path := _path(file, folder)):
        return
    sorts = dict[tuple[str, str, bool, bool], int]()
    codes = [sorts.setdefault((one.name, one.kind, one.negative, bool(one.box)), len(sorts)) for one in shapes]
    outlines = shapely.GeometryCollection([one.geometry for one in shapes if one.kind == "outlines"])
    np.savez(
        stream := io.BytesIO(),
        sorts=json.dumps(list(sorts)),
        codes=np.array(codes, np.min_scalar_type(len(sorts))),
        boxes=np.array([one.box for one in shapes if one.box], float).reshape(-1, 4),
        outlines=np.frombuffer(outlines.wkb, np.uint8),
    )
    storage.write_bytes(path, stream.getvalue())


def parked_shapes(file: FileInfo, folder: str) -> list[Shape] | None:
    """None where they were not parked, or the file has changed since."""
    if not (path := _path(file, folder)) or not (data := storage.read_if_present(path)):
        return None
    arrays = np.load(io.BytesIO(data))
    sorts, boxes = json.loads(arrays["sorts"].item()), zip(*arrays["boxes"].T.tolist(), strict=True)
    outlines = iter(shapely.get_parts(shapely.from_wkb(arrays["outlines"].tobytes())))
    return [
        Shape(name, kind, next(outlines) if kind == "outlines" else NO_AREA, next(boxes) if has_box else None, negative)
        for name, kind, negative, has_box in map(sorts.__getitem__, arrays["codes"].tolist())
    ]


def _path(file: FileInfo, folder: str) -> str | None:
    version = digest(file.path, file.size, file.checksum or file.modified)
    return storage.join(folder, f"{version}.npz") if folder and file.size > _PARSED_AGAIN_BYTES else None
