"""What the report says of the sources: problems, what each check dropped, outliers, and which ones to picture."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from imaging_io import storage
from imaging_io.dataset.ledger import Row
from imaging_io.dataset.manifest import WORK_FOLDER, Manifest
from transforms.core.previews import Preview
from transforms.core.run import Run
from transforms.output.sheets import Sheet

# These bound the page at a few megabytes for any cohort.
MAX_CARDS = 120
MAX_LISTED = 200
_MIN_COHORT = 5  # with fewer, nothing can be called unusual
# For each column: the words for a low and a high value, and the least ratio to the median that is worth a flag.
_MEASURES = {
    "haematoxylin": ("weak haematoxylin", "strong haematoxylin", 1.4),
    "eosin": ("weak eosin", "strong eosin", 1.4),
    "planned": ("low yield", "high yield", 4.0),
}
_CARD_COLUMNS = ("source", "status", "records", *_MEASURES)  # all that is held of each of many thousand rows


@dataclass(slots=True)
class Card:
    row: Row
    path: str
    flags: list[str]
    preview: Preview | None = None  # loaded for the cards that are shown


@dataclass
class SourceReview:
    listed: dict[str, list[Row]] = field(default_factory=lambda: {"failed": [], "empty": []})
    skipped: Counter[str] = field(default_factory=Counter)
    skipped_examples: dict[str, Row] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    cards: list[Card] = field(default_factory=list)
    with_preview: int = 0
    flagged: int = 0


def review_sources(run: Run, manifest: Manifest, sheets: Sequence[Sheet]) -> SourceReview:
    folders = (run.path(WORK_FOLDER, fingerprint, "previews") for fingerprint in manifest.facts["runs"])
    found = (storage.path_of(file) for folder in folders for file in storage.find(folder))
    previews = {path.rpartition("/")[2]: path for path in found}
    review, cards = SourceReview(), []
    for sheet in sheets:
        _tally(review, sheet)
        paths = {at: previews[name] for at, name in enumerate(sheet.preview_names.unpack()) if name in previews}
        for row, path in zip(sheet.rows(list(paths)), paths.values(), strict=True):
            cards.append(Card({name: row[name] for name in _CARD_COLUMNS if name in row}, path, _own_flags(row)))
    _flag_outliers([card for card in cards if card.row["status"] == "ok"])
    flagged = sorted((card for card in cards if card.flags), key=lambda card: -len(card.flags))
    plain = [card for card in cards if not card.flags]
    review.cards = flagged[: MAX_CARDS - min(len(plain), MAX_CARDS // 4)]
    room = min(len(plain), MAX_CARDS - len(review.cards))
    review.cards += [plain[number * len(plain) // room] for number in range(room)]
    loaded = Preview.load_each([card.path for card in review.cards])
    for card, preview in zip(review.cards, loaded, strict=True):
        card.preview = preview
    review.with_preview, review.flagged = len(cards), len(flagged)
    return review


def _tally(review: SourceReview, sheet: Sheet) -> None:
    statuses = sheet.column("status")
    for status, listed in review.listed.items():
        listed += sheet.rows([at for at, own in enumerate(statuses) if own == status][: MAX_LISTED - len(listed)])
    if "skipped" in statuses:
        reasons = [why if own == "skipped" else None for own, why in zip(statuses, sheet.column("reason"), strict=True)]
        review.skipped.update(reason for reason in reasons if reason is not None)
        new = [reason for reason in review.skipped if reason not in review.skipped_examples]
        review.skipped_examples |= zip(new, sheet.rows([reasons.index(reason) for reason in new]), strict=True)
    for name in sheet.names:
        if name == "damaged" or name.startswith("dropped_"):
            for status, count in zip(statuses, sheet.column(name), strict=True):
                if status != "failed" and count is not None:
                    review.dropped[name.removeprefix("dropped_")] += count


def _own_flags(row: Row) -> list[str]:
    flags = [row["status"]] if row["status"] in ("failed", "empty") else []
    if row["status"] == "ok" and row.get("damaged"):
        flags.append("damaged tiles")
    return [*flags, row["warning"]] if row.get("warning") else flags


def _flag_outliers(cards: Sequence[Card]) -> None:
    """Flags what lies far from the median by the cohort's own spread (a robust z over 3.5), on a log scale."""
    for column, (low, high, least_ratio) in _MEASURES.items():
        measured = [card for card in cards if card.row.get(column, 0) > 0]
        if len(measured) >= _MIN_COHORT:
            logs = np.log([card.row[column] for card in measured])
            offsets = logs - np.median(logs)
            limit = max(3.5 * 1.4826 * float(np.median(np.abs(offsets))), np.log(least_ratio))
            for card, offset in zip(measured, offsets, strict=True):
                if abs(offset) > limit:
                    card.flags.append(f"{high if offset > 0 else low}: {np.exp(offset):.2g} times the median")
