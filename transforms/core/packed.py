"""Keeps planned work small, since a local job holds all of it in the launcher's memory."""

import pickle
import zlib
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Packed(Generic[T]):
    """A value that crosses a shuffle compressed."""

    def __init__(self, value: T) -> None:
        self._data = zlib.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), 1)

    def unpack(self) -> T:
        return pickle.loads(zlib.decompress(self._data))


class PicklesPacked:
    """For a dataclass that always does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (type(self), Packed(vars(self)))


def _unpacked(cls: type[T], fields: Packed[dict[str, Any]]) -> T:
    return cls(**fields.unpack())
