"""What the text of a table's cell means: nothing, a number, or an id."""

import hashlib
import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# In lower case. "None" is left out, since it is a class in a column of treatments.
MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "null", "#n/a", "#na", "--", "'--"}
    | {f"[{word}]" for word in ("not available", "not applicable", "not evaluated", "not reported")}
    | {f"[{word}]" for word in ("unknown", "discrepancy", "pending")}
)
# Among numbers, these too stand for a missing one.
PLACEHOLDERS = frozenset({"none", "-", "?", ".", "unknown", "not reported"})

_NUMBER = r"^[-+\x{2212}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_NUMBER_PATTERN = re.compile(_NUMBER.replace(r"\x{2212}", "\N{MINUS SIGN}"), re.ASCII)
_FILE_NAME = (
    r"^(?:.*[/\\])?(.+?)\.(?:(?:ome\.)?(?:tiff?|btf|tf[28])|svs|ndpi|mrxs|scn|bif|vms|vmu|svslide|czi|qptiff|dcm)$"
)
_FILE_NAME_PATTERN = re.compile(_FILE_NAME)
_FEW_IDS = 32


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_number(cell: str) -> bool:
    """With a decimal point or a decimal comma."""
    return _NUMBER_PATTERN.match(cell) is not None


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def among(cells: pa.Array, spellings: Collection[str]) -> np.ndarray:
    """Which cells are one of these spellings, in any letter case."""
    lowered = pc.utf8_lower(pc.utf8_normalize(pa.array(list(spellings), pa.string()), "NFC"))
    return pc.is_in(pc.utf8_lower(cells), lowered).to_numpy(zero_copy_only=False)


def to_numbers(cells: pa.Array) -> np.ndarray:
    """Float64, with NaN for every cell that is no finite number. A comma is taken for a decimal comma."""
    try:
        numbers = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        plain = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\N{MINUS SIGN}", "-")
        numbers = pc.if_else(matches(cells, _NUMBER), plain, None).cast(pa.float64())
    values = numbers.to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def doubtful_comma(numbers: pa.Array, delimiter: str) -> int | None:
    """The first of a column's numbers whose comma may not be a decimal comma: it may mark thousands, or a list."""
    if not len(numbers) or b"," not in numbers.buffers()[-1].to_pybytes():  # far quicker than a look at each cell
        return None
    if not (commas := matches(numbers, ",")).any():
        return None
    like_thousands = matches(numbers, r"^[-+]?[1-9]\d{0,2},\d{3}$")[commas].all()
    if delimiter == "," or matches(numbers, r"\.").any() or (like_thousands and delimiter != ";"):
        return int(commas.argmax())
    return None


def without_extension(identifier: str) -> str:
    return found[1] if (found := _FILE_NAME_PATTERN.match(identifier)) else identifier


def combined_hashes(parts: Sequence[np.ndarray]) -> np.ndarray:
    """One hash for an id of several parts, in their order. 0 where a part is missing."""
    combined = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        combined = combined * np.uint64(0x9E3779B97F4A7C15) + part.astype(np.uint64)
    return np.where(np.all(parts, axis=0), combined, np.uint64(0))


def id_hashes(ids: pa.Array | Sequence[str | None]) -> np.ndarray:
    """64 bits for each id, the same in any letter case and with or without a scan's folder and extension. 0 for none.

    Two million UIDs take 16 MB this way, and the odds that any two collide are one in ten million.
    """
    # Each series asks about a few ids. Arrow's calls for those would make planning small series 40% slower.
    if not isinstance(ids, pa.Array) and len(ids) <= _FEW_IDS and "".join(filter(None, ids)).isascii():
        return _hashed([without_extension(one.strip().lower()).encode() if one else b"" for one in ids])
    distinct = (ids if isinstance(ids, pa.Array) else pa.array(ids, pa.string())).dictionary_encode()
    text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(distinct.dictionary, "NFKC")))
    if matches(text, r"\.[a-z]").any():
        text = pc.replace_substring_regex(text, _FILE_NAME, r"\1")
    return _hashed([*text.cast(pa.binary()).to_pylist(), b""])[distinct.indices.fill_null(-1).to_numpy()]


def _hashed(ids: Sequence[bytes]) -> np.ndarray:
    digests = [hashlib.blake2b(one, digest_size=8).digest() if one else bytes(8) for one in ids]
    return np.frombuffer(b"".join(digests), "<u8")
