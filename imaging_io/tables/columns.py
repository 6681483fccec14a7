"""One column of a label table: how it is held, what type it has, and what its name says of it."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io.dataset.manifest import Feature
from imaging_io.errors import UsageError
from imaging_io.names import loose
from imaging_io.tables import cells
from imaging_io.tables.layout import TableLayout

MAX_CLASSES = 100
_FEW_ROWS = 16  # up to so many are quicker to read one by one than with a call of Arrow

_ID = "(id|ids|no|nr|num|number|code|key|barcode|identifier|uid|uuid|#)"
_PATIENT = re.compile(
    rf"(cases|demographic)?(bcr|anon|anonymi[sz]ed)?(patient|subject|participant|donor|person|case)(submitter)?{_ID}?"
    rf"|(pat|pt){_ID}|id(patient|subject)|(cases)?submitterid|pid|(patient)?mrn|medicalrecord{_ID}|nhs{_ID}"
)
_PERSONAL = re.compile(
    r"(patient|subject|first|last|full|given|family|middle|sur|fore)?('?s)?name"
    r"|(patient)?('?s)?(dob|birthdate|birthday|dateofbirth|address|phone|email|ssn|initials)"
)
_UID = re.compile(r"(sop|series|study)(instance)?uid")
_SOURCE = re.compile(rf".*(slide|file|image|wsi|scan|sample|study|series|accession)({_ID}|name|path)?|name|path")
_ENDS_IN_ID = re.compile(r"(.*[\W_])?(?i:u?u?id|key|barcode|identifier)|.*[a-z]U?(ID|Id)")
_DRESSED_NUMBER = r"^[-+]?(\d+([.,]\d+)?\s?%|\d{1,3}([,.'\s\x{a0}\x{202f}]\d{3})+([.,]\d+)?)$"
# All that a message may quote: a spreadsheet's error, or a short number and its unit. Any other cell may be private.
_QUOTABLE = re.compile(r"#[A-Z/0]+[!?]|[<>~+-]? ?(\d{1,3}([.,]\d\d?)?|\d[.,]\d{3}) ?(%|[a-z]{1,2})?")
_SITE = re.compile(r".*(site|cent(er|re)|(?<!avai)lab(?!el)|hospital|institution|scanner|batch|cohort).*")


def names_patient(column: str) -> bool:
    return bool(_PATIENT.fullmatch(loose(column)))


def names_personal_detail(column: str) -> bool:
    return bool(_PERSONAL.fullmatch(loose(column)))


def names_uid(column: str) -> bool:
    return bool(_UID.fullmatch(loose(column)))


def names_an_id(column: str) -> bool:
    return (
        names_patient(column)
        or names_uid(column)
        or bool(_SOURCE.fullmatch(loose(column)) or _ENDS_IN_ID.fullmatch(column))
    )


def names_site(column: str) -> bool:
    return bool(_SITE.fullmatch(loose(column)))


@dataclass(frozen=True)
class Column:
    """Each distinct value once, and for each row its place among them: one byte a row for a flag."""

    values: pa.Array  # null for a missing cell
    codes: np.ndarray

    @classmethod
    def of(cls, values: pa.Array) -> Self:
        encoded = values.dictionary_encode(null_encoding="encode")
        return cls(encoded.dictionary, encoded.indices.to_numpy().astype(np.min_scalar_type(len(encoded.dictionary))))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        whole = cls.of(pa.concat_arrays([part.values for part in parts]))
        starts = np.cumsum([0] + [len(part.values) for part in parts])
        codes = [whole.codes[start:][part.codes] for start, part in zip(starts, parts, strict=False)]
        return cls(whole.values, np.concatenate(codes))

    def recoded(self, values: pa.Array) -> Self:
        """With each distinct value replaced. Those that become equal, as 1 and 1.0 do, merge."""
        merged = self.of(values)
        unchanged = len(merged.values) == len(values)  # then the codes are shared, and cost nothing
        return type(self)(merged.values, self.codes if unchanged else merged.codes[self.codes])

    def composed(self) -> Self:
        """An accent may be typed apart from its letter, which must not make a second class that looks the same."""
        return self.recoded(pc.utf8_normalize(self.values, "NFC"))

    def without(self, spellings: frozenset[str]) -> Self:
        return self.recoded(pc.if_else(cells.among(self.values, spellings), None, self.values))

    def zeroed(self, rows: np.ndarray) -> Self:
        """A column of numbers, with 0 in the rows that are marked."""
        values = pa.concat_arrays([self.values, pa.array([0], self.values.type)])
        merged = self.of(values)
        return type(self)(merged.values, np.where(rows, merged.codes[-1], merged.codes[self.codes]))

    def holds_numbers(self) -> bool:
        return bool(self.values.type != pa.string())

    def at(self, rows: np.ndarray) -> list[Any]:
        """Python values; None for a missing cell, and for row -1."""
        if len(rows) <= _FEW_ROWS:
            return [None if row < 0 else self.values[int(self.codes[row])].as_py() for row in rows.tolist()]
        return self.values.take(pa.array(self.codes[rows], mask=rows < 0)).to_pylist()

    def first_row(self, value: int) -> int:
        return int((self.codes == value).argmax())

    def feature(self) -> Feature:
        kind = {pa.int64(): "int64", pa.float64(): "float"}.get(self.values.type, "bytes")
        present = self.values.drop_null()
        countable = 0 < len(present) <= MAX_CLASSES and kind != "float"
        return Feature(kind, classes=tuple(sorted(present.to_pylist())) if countable else None, label=True)


def typed(column: Column, name: str, layout: TableLayout, rows: np.ndarray) -> Column:
    """As whole numbers or floats where all cells are; else as text. Measurements with a stray word are refused."""
    numeric = column.without(cells.PLACEHOLDERS)
    text, numbers = numeric.values, cells.to_numbers(numeric.values)
    is_number = ~np.isnan(numbers)
    is_word = ~is_number & text.is_valid().to_numpy(zero_copy_only=False)

    def refusal(value: int, cause: str, remedy: str) -> UsageError:
        cell, is_private = text[value].as_py(), names_an_id(name) or names_personal_detail(name)
        shown = f" ({cell!r})" if _QUOTABLE.fullmatch(cell) and not is_private else ""
        return UsageError(
            f"{layout.path}, row {rows[numeric.first_row(value)]}, column {name}: the cell{shown} {cause}. {remedy}, "
            f"store the column as text with --text_columns={name}, or leave it out of --label_columns."
        )

    if is_word.any():
        measured = is_number.sum() > 10 or (numbers[is_number] % 1).any()
        if measured and is_number[numeric.codes].sum() > is_word[numeric.codes].sum() and not names_an_id(name):
            raise refusal(int(is_word.argmax()), "is not a number, as most are", "Mend it, list it in --na_values")
        if (dressed := cells.matches(text, _DRESSED_NUMBER))[is_word].all():
            raise refusal(int(dressed.argmax()), "has a unit or a thousands separator", "Write plain numbers")
        return column
    if not is_number.any() or cells.matches(text, r"^0\d+$|^[-+]?\d{19,}$").any():
        return column  # codes such as 007
    if (doubtful := cells.doubtful_comma(text, layout.delimiter)) is not None:
        raise refusal(doubtful, "has a comma that may or may not be a decimal mark", "Write numbers as 1234.5")
    if cells.matches(text, r"^[-+]?\d+$")[is_number].all():
        return numeric.recoded(pc.utf8_ltrim(text, "+").cast(pa.int64()))
    return numeric.recoded(pa.array(numbers, mask=~is_number))
