"""Keeps planned work small, since a local job holds all of it in the launcher's memory."""

import functools
import pickle
from typing import Any, Generic, TypeVar

from isal import isal_zlib  # several times as fast as zlib

T = TypeVar("T")


class Packed(Generic[T]):
    """A value that crosses a shuffle compressed."""

    def __init__(self, value: T) -> None:
        self._data = isal_zlib.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), 1)

    def unpack(self) -> T:
        return pickle.loads(isal_zlib.decompress(self._data))


class PicklesPacked:
    """For a frozen dataclass that always does. It is packed just once, though Beam pickles it to estimate sizes too."""

    @functools.cached_property
    def _packed(self) -> Packed[dict[str, Any]]:
        return Packed(vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (type(self), self._packed)


def _unpacked(cls: type[T], fields: Packed[dict[str, Any]]) -> T:
    value = cls(**fields.unpack())
    vars(value)["_packed"] = fields
    return value
