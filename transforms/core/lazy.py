"""A sequence whose items are made as they are read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Lazy(Sequence[T]):
    """Each loop over it calls `make` and keeps nothing. Once asked for its length or an item, it keeps them all."""

    def __init__(self, make: Callable[[], Iterable[T]]) -> None:
        self._make = make
        self.kept: tuple[T, ...] | None = None

    def __iter__(self) -> Iterator[T]:
        # A generator, so as to choose late: list() asks for the length between this call and the first item.
        yield from self._make() if self.kept is None else self.kept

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
