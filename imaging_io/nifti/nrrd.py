"""The header of a NRRD file, parsed by pynrrd."""

import io
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.nifti.header import VolumeHeader, checked_affine, checked_dtype, checked_shape

_LONGEST_HEADER = 4 << 20
_COMPRESSIONS = {"raw": "", "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_SIGNS = {"lps": (1, 1, 1), "ras": (-1, -1, 1), "las": (1, -1, 1)}  # of each axis, beside LPS
_MILLIMETRES = {"m": 1000, "cm": 10, "mm": 1, "": 1, "um": 0.001, "µm": 0.001, "micron": 0.001, "microns": 0.001}
_ELSEWHERE = ("data file", "datafile", "line skip", "lineskip", "byte skip", "byteskip")


def parse_nrrd(stream: BinaryIO) -> VolumeHeader:
    import nrrd

    start = b""
    while not (end := re.search(rb"\n\r?\n", start)):
        if len(start) > _LONGEST_HEADER or not (more := stream.read(len(start) or 4096)):
            raise SourceError("unreadable", "No voxels follow its header within 4 MB. Save it as one .nrrd file.")
        start += more
    fields = nrrd.read_header(start[: end.end()].decode(errors="replace").split("\n"))
    if fields["encoding"] not in _COMPRESSIONS or any(fields.get(name) for name in _ELSEWHERE):
        raise SourceError("unreadable", "Its voxels are text, or do not follow its header. Save it as one binary file.")
    shape = checked_shape(fields["sizes"].tolist())
    # pynrrd names the type only by reading voxels, so it is given none.
    dtype = nrrd.read_data({**fields, "dimension": 1, "sizes": np.array([0]), "encoding": "raw"}, io.BytesIO()).dtype
    space = fields.get("space", "").lower()
    signs = _SIGNS.get("".join(word[:1] for word in space.split("-")) if "-" in space else space)
    return VolumeHeader(
        shape,
        checked_affine(np.diag([*(signs or (1, 1, 1)), 1]) @ _matrix(fields)),
        signs is not None and "space directions" in fields,
        checked_dtype(dtype),
        _COMPRESSIONS[fields["encoding"]],
        stream_start=end.end(),
        names=_segment_names(fields),
    )


def _matrix(fields: Mapping[str, Any]) -> np.ndarray:
    matrix = np.eye(4)
    steps = fields["space directions"] if "space directions" in fields else np.diag(fields.get("spacings", [0] * 3))
    if np.shape(steps) != (3, 3):
        raise SourceError("not_3d", "Its axes are not the three of space. Save it as a 3-D file.")
    matrix[:3, :3], matrix[:3, 3] = np.transpose(steps), fields.get("space origin", 0)
    for axis, unit in enumerate(fields.get("space units", ())):
        if unit not in _MILLIMETRES:
            raise SourceError("no_geometry", f"Its unit of length is {unit!r}. Save it in mm.")
        matrix[axis] *= _MILLIMETRES[unit]
    return matrix


def _segment_names(fields: Mapping[str, Any]) -> tuple[tuple[int, str], ...]:
    segments = [found[1] for key in fields if (found := re.fullmatch(r"(Segment\d+)_Name", key))]
    return tuple((int(fields.get(f"{one}_LabelValue", 1)), fields[f"{one}_Name"]) for one in segments)
