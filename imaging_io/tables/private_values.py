"""Tells from a column's values whether it identifies people or holds free text, whatever its header says.

Values alone cannot always tell: 104233 may be a count or a record number, and "Barrett" a class or a patient. There a
header that sounds like a label keeps the column, and any other loses it, since a lost label is the lesser harm.
"""

import re
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from imaging_io.tables import cells
from imaging_io.tables.columns import MAX_CLASSES, Column
from imaging_io.tables.words import PERSON_NAMES, Heading, is_label_word, words_of

_JUDGED_VALUES = 2000
_FEW, _MANY = 8, 20  # distinct values: most labels have a few, and hardly any has many
_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DATE = re.compile(
    r"(?<![\d.])((19|20)\d\d([-/.])\d\d?\3\d\d?|\d\d?([-/.])\d\d?\4(19|20)?\d\d)(?![\d])|\d{4}年\d\d?月"
    rf"|\b\d\d?(st|nd|rd|th|\.)?[-/ ]?{_MONTH}[-/, ]*\d\d|\b{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}}",
    re.IGNORECASE,
)
_CONTACT = re.compile(r"[^\s@]@[\w-]+\.\w|\b\d+[a-z]? (\w+ ){1,3}(street|st|road|rd|avenue|ave|lane|drive|way)\b", re.I)
_TITLED_NAME = re.compile(r"\b(Mr|Mrs|Ms|Miss|Dr|Prof|Herr|Frau|Mme|Sra?)\.? [A-Z]|[^\W\d]\^[^\W\d]")
_INITIALS = re.compile(r"([A-Z]\. ?){1,3}([A-Z][\w'-]+)?|[A-Z][\w'-]+,? ([A-Z]\. ?){1,3}")
_NAME = re.compile(r"[^\W\d_]+([ ,.'\N{RIGHT SINGLE QUOTATION MARK}_-]+[^\W\d_]+){0,5}\.?")
_PARTICLES = frozenset({"al", "bin", "da", "de", "del", "der", "di", "du", "el", "la", "le", "van", "von"})
# Full of digits, and yet classes: ranges, ICD-O morphologies, Gleason and TNM scores, and variants of a gene.
_CODED_CLASS = re.compile(
    r"\d{1,2}\d?(0{1,3}|9{2,3})? ?- ?\d*(0|9)|[mM]?-?[89]\d{3}/\d|[cgp]\.\S+|rs\d+|.+[+=<>%].*|[<>].*"
)


def looks_like(header: str, column: Column, patients: int) -> str | None:
    """The private data that a column seems to hold, such as "names", or None. `patients` bounds their number."""
    present = column.without(cells.PLACEHOLDERS)
    rows_of = np.bincount(present.codes, minlength=len(present.values))
    is_filled = present.values.is_valid().to_numpy(zero_copy_only=False)
    if not is_filled.any():
        return None
    numbers, heading = cells.to_numbers(present.values), Heading.of(header)
    is_number = ~np.isnan(numbers)
    patients = min(patients, int(rows_of[is_filled].sum()))
    if rows_of[is_number].sum() > rows_of[is_filled].sum() / 2:
        is_padded = cells.matches(present.values, r"^0\d{4,}$").any()
        is_grouped = cells.matches(present.values, r"^[1-9]\d{1,2}[.,]\d{3}$")[is_number].all()  # as 483,920 is
        if is_padded or (is_grouped and heading.names_id and not heading.names_measure):
            return "record numbers"
        if _are_record_numbers(numbers[is_number], heading):
            return "record numbers"
        texts = present.values.filter(is_filled & ~is_number)[:_JUDGED_VALUES].to_pylist()
        # A lone date among numbers is a spreadsheet's doing, and is refused where the column gets its type.
        return "free text" if any(map(_is_sentence, texts)) else None
    texts = present.values.drop_null()[:_JUDGED_VALUES].to_pylist()
    return _text_kind(texts, heading, int(is_filled.sum()), patients)


def _are_record_numbers(numbers: np.ndarray, heading: Heading) -> bool:
    """`numbers` are the distinct ones."""
    if (numbers % 1).any() or numbers.min() < 0 or heading.names_measure:
        return False
    typical, spread = np.median(numbers), np.ptp(numbers)
    if typical >= 10_000:  # no age or survival in days; a count, unlike an id, may be of any length, or rounded
        shortest, longest = np.log10(np.quantile(numbers, [0.1, 0.9], method="nearest") + 1).astype(int)
        is_even = shortest == longest or (shortest >= 5 and longest - shortest < 3)
        return heading.names_id or bool(is_even and (numbers % 100).any() and not heading.names_label)
    if heading.names_label or len(numbers) < 2:
        return False
    if heading.names_id:
        return bool(typical >= 100 or 10 < len(numbers) > spread / 2)
    are_years = numbers.min() >= 1900 and numbers.max() <= 2100
    # Numbers that are handed out in turn lie closer together than measurements do.
    is_serial = numbers.min() >= 1000 and spread < max(typical / 10, 2 * len(numbers))
    return bool(is_serial and len(numbers) > 2 and not are_years)


def _text_kind(texts: Sequence[str], heading: Heading, distinct: int, patients: int) -> str | None:
    def share(test: Callable[[str], object]) -> float:
        return statistics.fmean(bool(test(text)) for text in texts)

    # Classes come back in many rows. So does a patient with several slides, but in fewer.
    repeats, repeats_often = distinct <= patients / 4, distinct <= min(patients / 20, MAX_CLASSES)
    words = statistics.fmean(len(text.split()) for text in texts)
    if share(_is_sentence) >= 0.2 or (words >= 6 and not (repeats and heading.names_label)):
        return "free text"
    if share(_CONTACT.search):
        return "addresses"
    if share(_DATE.search):
        return "dates" if words < 4 else "free text"
    known_share = 0.6 if heading.names_label else 0.3
    if share(_TITLED_NAME.search) or share(_has_full_name) or share(_is_known_name) >= known_share:
        return "names"
    may_be_classes = heading.names_label and not heading.names_id and (distinct <= _MANY or repeats_often)
    if share(_is_long_code) > 0.2 and not may_be_classes:
        return "record numbers"
    if heading.names_label:
        return None
    has_label_words = share(lambda text: any(map(is_label_word, words_of(text)))) >= 0.3
    if heading.names_note and words > (3 if has_label_words else 1):
        return "free text"
    if share(_INITIALS.fullmatch) > 0.5 and not has_label_words:
        return "names"
    if distinct < 2 or (repeats_often and distinct <= _FEW and not heading.names_id):
        return None
    if share(_is_code) > 0.5 and (heading.names_id or distinct > 2):
        return "record numbers"
    if has_label_words:
        return "free text" if words >= 5 and not repeats else None
    # A few single words that repeat are more often classes than surnames.
    may_be_surnames = heading.names_id or distinct > (_FEW if repeats else 2)
    if share(_is_shaped_like_name) > 0.7 and (words > 1.5 or may_be_surnames):
        return "names"
    if words > 2:
        return "free text"
    return "identifiers" if distinct > _MANY and not repeats else None


def _is_sentence(text: str) -> bool:
    words = len(text.split())
    is_punctuated = re.search(r"[^\W\d]{3}[.!?](\s|$)", text)
    return words >= 15 or bool(words >= 4 and is_punctuated) or "\n" in text or "\N{IDEOGRAPHIC FULL STOP}" in text


def _is_long_code(text: str) -> bool:
    """Such as H104233, 943 476 5919, a UUID or a TCGA barcode."""
    digits = sum(map(str.isdigit, text))
    is_long = re.search(r"\d{5}", text) or (digits >= 6 and re.search(r"\d{3}|\d\d[- ]\d\d[- ]\d\d|[\da-f]{8}", text))
    return bool(is_long or (text.startswith("TCGA-") and text.count("-") > 1)) and not _CODED_CLASS.fullmatch(text)


def _is_code(text: str) -> bool:
    """Such as P001, Pt-7 or C3L-A7-B2."""
    found = re.search(r"(?i)(\d{3}$|\d{4}|^(pat|pt[-_ ]|case|subj?)\D*\d+$|^\w+(-\w*\d\w*){2}|^p[-_]?\d\d$)", text)
    return bool(found) and not _CODED_CLASS.fullmatch(text)


def _is_known_name(text: str) -> bool:
    words = words_of(text)
    return bool(_NAME.fullmatch(text) and PERSON_NAMES.intersection(words)) and not any(map(is_label_word, words))


def _has_full_name(text: str) -> bool:
    return sum(word in PERSON_NAMES for word in words_of(text)) > 1 and not any(map(is_label_word, words_of(text)))


def _is_shaped_like_name(text: str) -> bool:
    """Capitalised words, or words in a script that has no capitals. Short ones in capitals are acronyms."""
    if not _NAME.fullmatch(text) or (text.isascii() and len(text) < (6 if text.isupper() else 3)):
        return False
    words = [word for word in re.split(r"[ ,]+", text) if word and word not in _PARTICLES]
    return all(word[0] == word[0].upper() and not re.search("[a-z][A-Z]$", word) for word in words)
