"""Parses JSON of any size in little memory."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_SPACE = re.compile(r"[ \t\n\r]*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)


def load_blocks(blocks: Iterator[str], ahead: int, shrink: Callable[[Any], Any]) -> Any:
    """As `json.loads`, but it holds only a block and `ahead` characters of the text, or one string.

    A list or an object that is longer is parsed member by member, and `shrink` may replace each of those at once.
    """
    text = _Text(blocks, ahead)
    whole = _value(text, shrink)
    if text.peek():
        raise text.damage()
    return whole


class _Text:
    def __init__(self, blocks: Iterator[str], ahead: int) -> None:
        self._blocks, self._ahead, self._decode = blocks, ahead, json.JSONDecoder().raw_decode
        self._text, self._at, self._passed = "", 0, 0

    def peek(self) -> str:
        """The next character but for spaces; none at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at >= self._ahead or not self._read():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> str:
        """The next character, which must be one of these."""
        if not (found := self.peek()) or found not in expected:
            raise self.damage()
        self._at += 1
        return found

    def decode(self) -> Any:
        """The next value, if all of it is at hand. Raises JSONDecodeError otherwise."""
        while self.peek() == '"' and not _STRING.match(self._text, self._at) and self._read():
            pass
        value, self._at = self._decode(self._text, self._at)
        return value

    def damage(self) -> ValueError:
        where = f"damaged at character {self._passed + self._at + 1:,}" if self.peek() else "cut short"
        return ValueError(f"The JSON is {where}")

    def _read(self) -> bool:
        if (block := next(self._blocks, None)) is not None:
            self._text, self._at, self._passed = self._text[self._at :] + block, 0, self._passed + self._at
        return block is not None


def _value(text: _Text, shrink: Callable[[Any], Any]) -> Any:
    try:
        return text.decode()
    except json.JSONDecodeError:
        pass  # it is long, or damaged: its members will show which
    if text.take("[{") == "[":
        return [shrink(_value(text, shrink)) for _ in _members(text, "]")]
    return {_key(text): shrink(_value(text, shrink)) for _ in _members(text, "}")}


def _members(text: _Text, end: str) -> Iterator[None]:
    """Stops before each one."""
    if text.peek() == end:
        text.take(end)
        return
    yield
    while text.take(f",{end}") == ",":
        yield


def _key(text: _Text) -> str:
    if text.peek() != '"':
        raise text.damage()
    key = _value(text, lambda same: same)
    text.take(":")
    return key
