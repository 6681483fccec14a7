"""A sequence that is made when it is first needed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Deferred(Sequence[T]):
    """Reads as a tuple does: the first look makes all items, and keeps them."""

    def __init__(self, make: Callable[[], Iterable[T]]) -> None:
        self._make = make
        self.kept: tuple[T, ...] | None = None

    def __len__(self) -> int:
        return len(self.keep())

    def __getitem__(self, at: Any) -> Any:
        return self.keep()[at]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.keep(),)

    def keep(self) -> tuple[T, ...]:
        if self.kept is None:
            self.kept = tuple(self._make())
        return self.kept


def streaming(items: Sequence[T]) -> Iterator[T]:
    """For the last reader: items that nobody has looked at are made one by one, and are not kept."""
    return iter(items._make() if isinstance(items, Deferred) and items.kept is None else items)
