"""Which records a repack keeps: --keep_fraction and --balance in the train split, then --fraction of every split."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io.dataset.manifest import Feature
from imaging_io.errors import UsageError
from imaging_io.names import require_column
from transforms.cohort import thin
from transforms.cohort.record_join import Chunks
from transforms.cohort.settings import is_class, stratify_columns
from transforms.cohort.splits import draw
from transforms.cohort.strata import Strata, id_features
from transforms.repack.settings import RepackSettings


@dataclass(frozen=True)
class _SplitRows:
    """One split's rows in one chunk of the index, as a `thin.Thinnable`."""

    key: str
    split: str
    rows: pa.Table
    columns: Sequence[str]

    def record_ids(self) -> list[str]:
        return self.rows["id"].to_pylist()

    def record_labels(self) -> list[dict[str, Any]]:
        return self.rows.select(self.columns).to_pylist()

    def keep(self, mask: np.ndarray) -> Self:
        return replace(self, rows=self.rows.filter(mask))


def subset(chunks: Chunks, features: Mapping[str, Feature], settings: RepackSettings) -> Iterator[tuple[str, pa.Table]]:
    """The rows that stay, in their order, in tables of one split each."""
    columns = _class_columns(features, settings)

    def pieces() -> Iterator[_SplitRows]:
        for number, rows in enumerate(chunks()):
            for split in rows["split"].unique().to_pylist():
                piece = _SplitRows(str(number), split, rows.filter(pc.equal(rows["split"], split)), columns)
                yield (
                    thin.keep_fraction(piece, settings.keep_rules(), settings.seed) if settings.keep_fraction else piece
                )

    kept = pieces()
    if column := settings.balance:
        counts = [count for piece in pieces() for count in thin.count_classes(piece, column)]
        quotas = thin.share_quotas(counts, column, settings.seed)
        kept = (thin.keep_quota(piece, column, settings.seed, quotas) for piece in kept)
    if settings.fraction < 1:
        ids = id_features(features)
        # Quantiles take a pass over the records of their own.
        seen = (row for piece in pieces() for row in _stratify_values(piece, settings)) if settings.stratify else ()
        kept = _take_fraction(kept, settings, Strata(settings.stratify, seen, ids))
    return ((piece.split, piece.rows) for piece in kept if len(piece.rows))


def _class_columns(features: Mapping[str, Feature], settings: RepackSettings) -> list[str]:
    """The features that the flags name. A misspelt feature or class is refused, or it would silently thin nothing."""
    asked: list[tuple[str, str | None, str | None]] = [
        ("--keep_fraction", r.column, r.value) for r in settings.keep_rules()
    ]
    asked.append(("--balance", settings.balance, None))
    columns = []
    if settings.fraction < 1 or not settings.labels_csv:  # new splits may go by a column that is not stored
        names = (column.name for column in stratify_columns(settings.stratify))
        columns += [require_column(name, features, "--stratify", settings.folder) for name in names]
    for flag, name, wanted in asked:
        if name:
            columns.append(require_column(name, features, flag, settings.folder))
            feature = features[columns[-1]]
            if not feature.classes and (feature.label or feature.type == "float"):
                raise UsageError(f"{flag} needs classes, but {name} has too many values. Bin it in a new --labels_csv.")
            if wanted is not None and not any(is_class(value, wanted) for value in feature.classes or ()):
                raise UsageError(f"{flag} names the class {wanted}, but those of {name} are {feature.classes}.")
    return list(dict.fromkeys(columns))


def _stratify_values(piece: _SplitRows, settings: RepackSettings) -> Iterator[tuple]:
    return zip(*(thin.record_classes(piece, name) for name, _ in stratify_columns(settings.stratify)), strict=True)


def _take_fraction(pieces: Iterator[_SplitRows], settings: RepackSettings, strata: Strata) -> Iterator[_SplitRows]:
    """Keeps --fraction of each split and class, to the nearest record, and at least one.

    A piece keeps as many records as its own raise the quota of all those seen so far, so rounding does not add up.
    """

    def quota(count: int) -> int:
        return max(min(count, 1), round(count * settings.fraction))

    passed = Counter[tuple[str, Any]]()
    for piece in pieces:
        ids = piece.record_ids()
        classes = list(map(strata.of, _stratify_values(piece, settings))) if settings.stratify else [None] * len(ids)
        draws = np.array([draw(settings.seed, "fraction", one) for one in ids], np.uint64)
        members, kept = defaultdict(list), np.zeros(len(ids), bool)
        for record in draws.argsort(kind="stable").tolist():
            members[piece.split, classes[record]].append(record)
        for stratum, records in members.items():
            before = passed[stratum]
            passed[stratum] += len(records)
            kept[records[: quota(passed[stratum]) - quota(before)]] = True
        yield piece.keep(kept)
