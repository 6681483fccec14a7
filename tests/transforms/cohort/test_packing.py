"""Splits and folds of patients whom sites tie together."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.site_cohorts import Shape, draw_cohort, members_of, our_folds, sklearn_folds, unevenness
from transforms.cohort.splits import assign

SHAPES = [
    Shape(216, 25),
    Shape(300, 10, skew=0.6),
    Shape(400, 30, mixing=0.2),
    Shape(600, 40, (0.5, 0.3, 0.15, 0.05)),
    Shape(216, 25, (1.0,)),
]
SHARES = {"train": 0.8, "test": 0.2}


def assert_as_even(ours, theirs):
    assert all(one <= other for one, other in zip(ours, theirs, strict=True)), (ours, theirs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_folds_are_as_even_as_scikit_learns(shape, seed):
    sites, classes = draw_cohort(shape, seed)
    both = our_folds(sites, classes, 5, seed), sklearn_folds(sites, classes, 5)
    assert_as_even(*(unevenness(found, classes, 5) for found in both))
    assert len(set(zip(sites, both[0], strict=True))) == shape.sites


@pytest.mark.parametrize("shape", SHAPES)
def test_so_are_a_test_split_and_the_folds_of_the_rest(shape):
    sites, classes = draw_cohort(shape, 0)
    ours, theirs = our_folds(sites, classes, 5, 0, 0.2), sklearn_folds(sites, classes, 5, 0.2)
    assert_as_even(*(unevenness(found < 0, classes, 2, (0.8, 0.2)) for found in (ours, theirs)))
    train = ours >= 0
    both = ours[train], sklearn_folds(sites[train], classes[train], 5)
    assert_as_even(*(unevenness(found, classes[train], 5) for found in both))


def test_thousands_of_families_come_out_even():
    sites, classes = draw_cohort(Shape(6000, 2500, (0.6, 0.3, 0.1)), 0)
    found = unevenness(our_folds(sites, classes, 5, 0), classes, 5)
    assert found.size <= 2 and found.mix < 0.001


def test_the_test_split_follows_the_seed_and_not_the_folds():
    sites, classes = draw_cohort(Shape(216, 25), 0)
    tests = [tuple(our_folds(sites, classes, 3, seed, 0.2) < 0) for seed in range(5)]
    assert len(set(tests)) >= 3
    assert tuple(place.split == "test" for place in assign(members_of(sites, classes), SHARES)[0]) == tests[0]


@pytest.mark.parametrize("listed_again", [True, False])
def test_an_append_of_sites_moves_nobody_and_evens_out_the_patients(listed_again):
    sites, classes = draw_cohort(Shape(400, 40, skew=0.5), 0)
    members, old = members_of(sites, classes), int((sites < 12).sum())
    before = {place.group: place for place in assign(members[:old], {"train": 0.5, "test": 0.5}, 2)[0]}
    after = {place.group: place for place in assign(members[0 if listed_again else old :], SHARES, 2, 0, before)[0]}
    assert all(after[group].side == before[group].side for group in before.keys() & after.keys())
    counts = Counter(place.side for place in (before | after).values())
    assert abs(counts["test", 0] + counts["test", 1] - 80) <= 3 and abs(counts["train", 0] - counts["train", 1]) <= 3


def test_every_split_gets_a_site_however_small_its_share():
    sites = np.repeat([0, 1, 2], [50, 40, 30])
    places, _ = assign(members_of(sites, sites % 2), {"train": 0.98, "validation": 0.01, "test": 0.01})
    assert len({place.split for place in places}) == 3 and places[0].split == "train"


@pytest.mark.parametrize(
    ("shape", "expected"),
    [(Shape(24, 0), "212011tt1t200221t002t01t"), (Shape(24, 12), "ttttttt22200111112201000")],
    ids=["patients alone", "sites"],
)
def test_a_seed_gives_the_same_folds_on_every_machine(shape, expected):
    sites = np.arange(shape.patients) ** 2 // 48 if shape.sites else np.arange(shape.patients)
    found = our_folds(sites, np.arange(shape.patients) % 3 // 2, 3, 7, 0.25)
    assert "".join("t" if fold < 0 else str(fold) for fold in found) == expected
