"""Deals blocks of patients to bins, which are splits or folds, so that each gets its share of every class."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from transforms.cohort.packing import pack

_Bin = TypeVar("_Bin", str, int)


def deal(
    strata: Mapping[str, Sequence[str]],
    shares: Mapping[_Bin, float],
    fixed: Mapping[str, _Bin],
    elsewhere: Mapping[_Bin, int],
    lot: Callable[[str], int],
) -> dict[str, _Bin]:
    """Each block's bin, given the class of each of its patients. `lot` gives a random number for a key.

    The `fixed` blocks stay where they are. `elsewhere` counts the patients of each bin who are in no block.
    """
    if all(len(patients) == 1 for patients in strata.values()):
        return _deal_patients({key: patients[0] for key, patients in strata.items()}, shares, fixed, elsewhere, lot)
    free: list[str] = sorted(key for key in strata if key not in fixed)
    if not free:
        return dict(fixed)
    names = sorted(shares, key=lambda name: lot(f"bin {name}"))  # so that the largest site is not always in fold 0
    counts = _count_classes([strata[key] for key in (*free, *fixed)])
    held = np.zeros((len(names), counts.shape[1]), int)
    number_of = {name: number for number, name in enumerate(names)}
    for name, own in zip(fixed.values(), counts[len(free) :], strict=True):
        if name in number_of:
            held[number_of[name]] += own
    # Patients who are not listed again have no known class, so they are taken to be like the rest.
    totals = counts.sum(0)
    held += np.outer([elsewhere.get(name, 0) for name in names], totals) // totals[0]
    bins = pack(counts[: len(free)], held, np.array([shares[name] for name in names]), lot("packing"))
    return {**fixed, **{key: names[number] for key, number in zip(free, bins.tolist(), strict=True)}}


def _count_classes(blocks: Sequence[Sequence[str]]) -> np.ndarray:
    """A row for each block: its patients, then those of each class."""
    column_of = {name: column for column, name in enumerate(sorted(set().union(*blocks)), 1)}
    counts = np.zeros((len(blocks), 1 + len(column_of)), int)
    counts[:, 0] = list(map(len, blocks))
    rows = np.repeat(np.arange(len(blocks)), counts[:, 0])
    np.add.at(counts, (rows, np.array([column_of[name] for block in blocks for name in block])), 1)
    return counts


def _deal_patients(
    strata: Mapping[str, str],
    shares: Mapping[_Bin, float],
    fixed: Mapping[str, _Bin],
    elsewhere: Mapping[_Bin, int],
    lot: Callable[[str], int],
) -> dict[str, _Bin]:
    """Gives each bin its share of each stratum, to within one patient. Odd ones go where the total lags most."""
    by_stratum: dict[str, list[str]] = defaultdict(list)
    for key in sorted(sorted(strata), key=lot):
        by_stratum[strata[key]].append(key)
    dealt = dict(fixed)
    totals = Counter(elsewhere) + Counter(fixed.values())
    for stratum in sorted(by_stratum, key=lambda stratum: (len(by_stratum[stratum]), stratum)):
        keys = by_stratum[stratum]
        free = [key for key in keys if key not in fixed]
        # Blocks that are not listed again have no known class, so they count only where there are no classes.
        have = Counter(fixed[key] for key in keys if key in fixed) + Counter(elsewhere if stratum == "" else {})
        bins = _fill(len(free), shares, have, totals)
        dealt.update(zip(free, bins, strict=True))
        totals.update(bins)
    # Rounding must not leave a bin empty while another can spare a block. The commonest class gives it.
    for empty in sorted(name for name in shares if not totals[name]):
        if spare := [key for key, name in dealt.items() if key not in fixed and totals[name] > 1]:
            key = max(reversed(spare), key=lambda key: totals[dealt[key]])
            totals.update({dealt[key]: -1, empty: 1})
            dealt[key] = empty
    return dealt


def _fill(count: int, shares: Mapping[_Bin, float], have: Counter[_Bin], totals: Counter[_Bin]) -> Iterable[_Bin]:
    """Bins for `count` more blocks of one stratum. `have` counts its blocks in each bin so far, and `totals` all."""
    names = sorted(shares)
    short = {name: round(shares[name] * (have.total() + count) - have[name], 9) for name in names}
    short_in_all = {name: shares[name] * (totals.total() + count) - totals[name] for name in names}
    bins = []
    for _ in range(count):
        name = max(names, key=lambda name: (math.floor(short[name]), short[name] > 0, short_in_all[name]))
        short[name] -= 1
        short_in_all[name] -= 1
        bins.append(name)
    return bins
