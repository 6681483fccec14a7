"""The bytes of an HDF5 file, and of a file that `torch.load` reads, made without PyTorch."""

import io
import pickle
import struct
import zipfile
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np


def hdf5_file(arrays: Mapping[str, np.ndarray], attributes: Mapping[str, Mapping[str, Any]]) -> bytes:
    """`attributes` are by the name of an array, or "/" for the root."""
    buffer = io.BytesIO()  # HDF5 seeks, which an object store's stream cannot
    with h5py.File(buffer, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values)
        for name, values_by_key in attributes.items():
            file[name].attrs.update(values_by_key)
    return buffer.getvalue()


def torch_file(matrix: np.ndarray) -> bytes:
    """One float32 tensor: an archive of its bytes, and of a pickle that names only what `weights_only` allows."""
    rows, columns = matrix.shape
    storage = _tuple(_text("storage"), _name("torch", "FloatStorage"), _text("0"), _text("cpu"), _int(matrix.size))
    shape, strides = _tuple(_int(rows), _int(columns)), _tuple(_int(columns), _int(1))
    hooks = _call(_name("collections", "OrderedDict"))
    rebuild = _name("torch._utils", "_rebuild_tensor_v2")
    tensor = _call(rebuild, storage + pickle.BINPERSID, _int(0), shape, strides, pickle.NEWFALSE, hooks)
    members: dict[str, bytes | memoryview] = {
        "data.pkl": pickle.PROTO + b"\x02" + tensor + pickle.STOP,
        "byteorder": b"little",
        "data/0": np.ascontiguousarray(matrix, "<f4").data.cast("B"),
        "version": b"3\n",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)  # with a fixed date, so the bytes repeat
    return buffer.getvalue()


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode("ascii")


def _int(number: int) -> bytes:
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(function: bytes, *arguments: bytes) -> bytes:
    return function + _tuple(*arguments) + pickle.REDUCE
