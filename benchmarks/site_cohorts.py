"""Seeded cohorts of patients at sites, and how evenly we and scikit-learn's StratifiedGroupKFold divide them."""

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from transforms.cohort.splits import Member, assign, group_key


class Shape(NamedTuple):
    patients: int
    sites: int  # 0: no patients are tied
    classes: tuple[float, ...] = (0.6, 0.4)
    skew: float = 1.0  # the spread of the logarithms of the sites' sizes
    mixing: float = 5.0  # the lower, the more each site keeps to one class


class Unevenness(NamedTuple):
    size: float  # the largest fold less the smallest, in patients, each counted from its share
    classes: float  # what scikit-learn minimises: the deviation of the folds' parts of a class, averaged over classes
    mix: float  # the root mean square of a class's share in a fold, less its share in all


def draw_cohort(shape: Shape, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each patient's site and class."""
    rng = np.random.default_rng(seed)
    if not shape.sites:
        return np.arange(shape.patients), rng.choice(len(shape.classes), shape.patients, p=shape.classes)
    weights = rng.lognormal(0, shape.skew, shape.sites)
    sizes = 1 + rng.multinomial(shape.patients - shape.sites, weights / weights.sum())
    mixes = rng.dirichlet(shape.mixing * np.array(shape.classes), shape.sites)
    classes = [rng.choice(len(mix), size, p=mix) for size, mix in zip(sizes, mixes, strict=True)]
    return np.repeat(np.arange(shape.sites), sizes), np.concatenate(classes)


def members_of(sites: np.ndarray, classes: np.ndarray) -> list[Member]:
    return [
        Member(f"{number}.svs", (group_key("patient", str(number)),), (group_key("site", str(site)),), frozenset([one]))
        for number, (site, one) in enumerate(zip(sites.tolist(), classes.tolist(), strict=True))
    ]


def our_folds(sites: np.ndarray, classes: np.ndarray, folds: int, seed: int, test_share: float = 0) -> np.ndarray:
    """Each patient's fold, or -1 in the test split."""
    shares = {"train": 1 - test_share, "test": test_share} if test_share else {"train": 1}
    places, _ = assign(members_of(sites, classes), shares, folds, seed)
    return np.array([place.fold if place.split == "train" else -1 for place in places])


def sklearn_folds(sites: np.ndarray, classes: np.ndarray, folds: int, test_share: float = 0) -> np.ndarray:
    """As `our_folds`. The test split is the first of 1 / `test_share` folds, as its users make one."""
    found, train = np.full(len(sites), -1), np.arange(len(sites))
    with warnings.catch_warnings(action="ignore"):  # of classes with fewer patients than there are folds
        if test_share:
            train, _ = next(StratifiedGroupKFold(round(1 / test_share)).split(sites, classes, sites))
        for fold, (_, inside) in enumerate(StratifiedGroupKFold(folds).split(train, classes[train], sites[train])):
            found[train[inside]] = fold
    return found


def unevenness(found: np.ndarray, classes: np.ndarray, folds: int, unequal: tuple[float, ...] = ()) -> Unevenness:
    shares = np.array(unequal or [1 / folds] * folds)
    counts = np.array([np.bincount(found[(classes == one) & (found >= 0)], minlength=folds) for one in set(classes)]).T
    counts = counts[:, counts.any(0)]
    sizes = counts.sum(1)
    mix = counts / np.maximum(sizes, 1)[:, None] - counts.sum(0) / counts.sum()
    spread = np.sqrt(((counts / counts.sum(0) - shares[:, None]) ** 2).mean(0)).mean()
    measures = np.ptp(sizes - shares * sizes.sum()), spread, np.sqrt((mix**2).mean())
    return Unevenness(*np.round(measures, 9).tolist())
