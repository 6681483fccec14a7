"""The conditions of --series_filter: a pattern to find in a keyword's value, or a comparison with it."""

import difflib
import functools
import operator
import re
from typing import NamedTuple

from imaging_io.dicom.elements import parse_numbers
from imaging_io.dicom.keywords import TAGS, tag_feature, value_representation
from imaging_io.errors import UsageError

_ORDERS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_SIGNS = "<=|>=|!=|==|<|>|="
_CONDITION = re.compile(rf"\s*(\w+)\s*(:|{_SIGNS})(.+)", re.DOTALL)
_NEXT_CONDITION = re.compile(rf",\s*(?=([A-Za-z]\w+)(:|\s*(?:{_SIGNS})))")
_YEARS = {"D": 1 / 365.25, "W": 7 / 365.25, "M": 1 / 12, "Y": 1}  # the units of an age string (PS3.5 6.2)


class Condition(NamedTuple):
    keyword: str
    sign: str  # ":" before a pattern
    operand: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (found := _CONDITION.fullmatch(text)):
            raise UsageError(
                "--series_filter takes KEYWORD:REGEX, as in ImageType:ORIGINAL, or a comparison, as in "
                f"'SliceThickness<=3', which a shell needs in quotes. Not {text!r}."
            )
        keyword, sign, operand = found.groups()
        return cls(keyword, sign.replace("==", "="), operand if sign == ":" else operand.strip())

    def check(self) -> None:
        """Raises UsageError for an operand that does not suit the keyword."""
        if self.sign == ":":
            try:
                re.compile(self.operand)
            except re.error as error:
                raise UsageError(f"--series_filter: {self.operand!r} is not a regular expression: {error}.") from None
        elif _holds_numbers(self.keyword):
            if "," in self.operand or len(_numbers(self.keyword, self.operand)) != 1:
                raise UsageError(f"--series_filter compares {self.keyword} with one number, not {self.operand!r}.")
        elif self.sign in _ORDERS:
            raise UsageError(f"--series_filter: {self.keyword} holds text. Use =, != or {self.keyword}:REGEX.")


def split_conditions(text: str) -> list[str]:
    """Cuts at commas, but for a pattern's own, as in B\\d{1,2} or Lung,W=1500."""
    parts, start = [], 0
    for found in _NEXT_CONDITION.finditer(text):
        # A misspelt keyword must be refused, and not pass for the end of a pattern.
        if found[2] == ":" or difflib.get_close_matches(found[1].lower(), map(str.lower, TAGS), 1, 0.85):
            parts.append(text[start : found.start()])
            start = found.end()
    return [*parts, text[start:]]


@functools.lru_cache(maxsize=1024)  # most values repeat throughout a series
def holds(condition: Condition, value: str) -> bool:
    """Of several values, all must be in order, and one must be equal. No comparison holds for an absent value."""
    keyword, sign, operand = condition
    if sign == ":":
        return bool(re.search(operand, value))
    if not _holds_numbers(keyword):
        return bool(value) and (operand in (value, *map(str.strip, value.split("\\")))) == (sign == "=")
    numbers, (bound,) = _numbers(keyword, value), _numbers(keyword, operand)
    if sign in _ORDERS:
        return bool(numbers) and all(_ORDERS[sign](number, bound) for number in numbers)
    return bool(numbers) and (bound in numbers) == (sign == "=")


def _holds_numbers(keyword: str) -> bool:
    feature = tag_feature(keyword)
    return value_representation(keyword) in ("AS", "DA", "TM") or bool(feature and feature.type != "bytes")


def _numbers(keyword: str, text: str) -> tuple[float, ...]:
    kind, scale = value_representation(keyword), 1.0
    if kind == "AS" and text[-1:] in _YEARS:
        text, scale = text[:-1], _YEARS[text[-1]]
    numbers = parse_numbers(text.encode(errors="replace")) or ()
    # A 32-bit float holds 0.7 as 0.699999988, which must equal 0.7.
    return tuple(float(f"{number:.7g}") if kind == "FL" else number * scale for number in numbers)
