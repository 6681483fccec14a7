"""Turns the typed cells of a workbook or Parquet file into the text that a CSV file would hold."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# What a cell was stored as. An id in any but the first has lost its spelling, and in the last two perhaps more.
TEXT, NUMBER, LONG_NUMBER, DATE = range(4)
_EXACT_BELOW = 1e15  # a spreadsheet keeps 15 digits
_TYPED_AS_NUMBER = re.compile(r"\+?(\d+\.?\d*)([eE][-+]?\d{1,2})?", re.ASCII)


def as_text(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The cells as text, with null for an empty one, and what each was stored as."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_decimal(values.type) and values.type.scale:
        values = values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False).astype(np.float64)
        is_long = np.abs(numbers) >= _EXACT_BELOW
        is_whole = ~is_long & (np.rint(numbers) == numbers)
        text = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=~is_whole).cast(pa.string())
        if not is_whole.all():
            text = pc.coalesce(text, values.cast(pa.string()))
        return text, np.where(is_long, LONG_NUMBER, NUMBER).astype(np.uint8)
    if pa.types.is_boolean(values.type):
        text, stored = pc.if_else(values, "True", "False"), TEXT
    elif pa.types.is_temporal(values.type):
        text, stored = pc.replace_substring_regex(values.cast(pa.string()), r"( 00:00:00)?(\.0+)?$", ""), DATE
    elif pa.types.is_integer(values.type) or pa.types.is_decimal(values.type):
        text, stored = values.cast(pa.string()), NUMBER
    else:
        text, stored = pc.utf8_trim_whitespace(values.cast(pa.string())), TEXT
    return text, np.full(len(values), stored, np.uint8)


def as_number(identifier: str | None) -> str | None:
    """The text of the number that a spreadsheet makes of this id, such as 7 of 007. None if it would lose digits."""
    found = _TYPED_AS_NUMBER.fullmatch(identifier.strip()) if identifier else None
    if not found or len(found[1].replace(".", "").strip("0")) > 15 or (number := float(found[0])) >= _EXACT_BELOW:
        return None
    return str(int(number)) if number.is_integer() else repr(number)
