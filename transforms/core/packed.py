"""Keeps planned work small, since a local job holds all of it in the launcher's memory."""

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
    """For a dataclass that always does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (type(self), Packed(vars(self)))


def _unpacked(cls: type[T], fields: Packed[dict[str, Any]]) -> T:
    return cls(**fields.unpack())
