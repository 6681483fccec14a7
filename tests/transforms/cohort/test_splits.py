import random
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imaging_io.dataset.link import Link
from imaging_io.errors import UsageError
from transforms.cohort.append import by_every_key
from transforms.cohort.splits import Member, Placement, assign, group_key

SHARES = {"train": 0.7, "validation": 0.1, "test": 0.2}
examples = settings(max_examples=60)


def member(patient, *classes, ties=(), **more):
    return Member(f"slide of {patient}", (group_key("patient", str(patient)),), ties, frozenset(classes), **more)


def places(members, *args, **options):
    return assign(members, *args, **options)[0]


@st.composite
def tangled_cohorts(draw):
    """Slides with up to two patient ids and a site, and a dozen loners so that no split need be empty."""
    slides = draw(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 90), st.integers(0, 40), st.integers(0, 2))))
    tangled = [
        Member(
            f"slide {number}",
            (group_key("patient", str(patient)), *[group_key("case", str(case))] * (case < 30)),
            (group_key("site", str(site)),) * (site < 8),
            frozenset([grade]),
        )
        for number, (patient, case, site, grade) in enumerate(slides)
    ]
    return draw(st.permutations(tangled + [member(100 + number, number % 2) for number in range(12)]))


@examples
@given(tangled_cohorts(), st.integers(0, 9))
def test_no_key_straddles_splits_or_folds_and_order_does_not_matter(members, seed):
    found = places(members, SHARES, 3, seed)
    by_key = defaultdict(set)
    for one, place in zip(members, found, strict=True):
        for key in one.keys + one.ties:
            by_key[key].add(place.side)
    assert {len(seen) for seen in by_key.values()} == {1}
    assert {place.split for place in found} == set(SHARES)
    backward, aliases = assign(members[::-1], SHARES, 3, seed)
    assert assign(members, SHARES, 3, seed) == (backward[::-1], aliases)


@examples
@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(0, 9))
def test_each_split_and_fold_has_its_share_of_each_class_to_within_one(sizes, seed):
    grades = [grade for grade, size in enumerate([30, *sizes]) for _ in range(size)]
    found = places([member(number, grade) for number, grade in enumerate(grades)], SHARES, 4, seed)
    for grade in set(grades):
        own = [place for place, other in zip(found, grades, strict=True) if other == grade]
        for split, share in SHARES.items():
            folds = [sum(place.side == (split, fold) for place in own) for fold in range(4)]
            assert abs(sum(folds) - share * len(own)) < 1
            assert max(folds) - min(folds) <= 1 or sum(place.split == split for place in found) <= 4
    for split, share in SHARES.items():
        assert abs(sum(place.split == split for place in found) - share * len(found)) < 2


@examples
@given(st.integers(10, 60), st.integers(1, 60), st.booleans(), st.integers(0, 9))
def test_an_append_moves_nobody_and_keeps_the_shares(old, new, listed_again, seed):
    members = [member(number) for number in range(old + new)]
    before = {place.group: place for place in places(members[:old], SHARES, 2, seed)}
    listed = members[0 if listed_again else old - 1 :]
    after = {place.group: place for place in places(listed, SHARES, 2, seed, before)}
    assert all(after[group] == before[group] for group in before.keys() & after.keys())
    counts = Counter(place.split for place in (before | after).values())
    assert all(abs(counts[split] - share * (old + new)) < 1.01 for split, share in SHARES.items())


def test_an_append_knows_a_site_again_from_the_facts():
    sites = [(group_key("site", str(number)),) for number in range(10)]
    first, aliases = assign([member(number, ties=site) for number, site in enumerate(sites)], SHARES)
    earlier = by_every_key(first, Link(aliases=aliases))
    later = [member(50 + number, ties=site) for number, site in enumerate(sites)]
    assert [place.side for place in places(later, SHARES, earlier=earlier)] == [place.side for place in first]


@pytest.mark.parametrize("before", ["test", "unlabelled"])
def test_an_append_may_not_put_a_patient_in_a_second_split(before):
    key = group_key("patient", "1")
    with pytest.raises(UsageError, match="another split"):
        assign([member(1, split="train")], {"train": 1}, earlier={key: Placement(key, before)})


def test_a_mixed_group_counts_as_its_rarest_class():
    members = [member(number, "common") for number in range(20)] + [member(0, "rare"), member(1, "rare")]
    for seed in range(10):
        assert {place.split for place in places(members, {"train": 0.5, "test": 0.5}, seed=seed)[-2:]} == {
            "train",
            "test",
        }


def test_every_patient_has_the_same_chance_over_seeds():
    members = [member(random.Random(number).random()) for number in range(10)]
    tested = Counter(
        n for seed in range(300) for n, p in enumerate(places(members, SHARES, seed=seed)) if p.split == "test"
    )
    assert len(tested) == 10 and all(35 < count < 85 for count in tested.values())


def test_a_small_share_gets_a_group_while_there_are_enough():
    assert {place.split for place in places([member(n) for n in range(3)], SHARES)} == set(SHARES)
    with pytest.raises(UsageError, match="would be empty"):
        assign([member(1), member(2), member(2)], SHARES)
    with pytest.raises(UsageError, match="--folds=5"):
        assign([member(n) for n in range(4)], {"train": 1}, folds=5)


def test_a_group_key_ignores_spelling_and_never_changes():
    assert {group_key("patient", text) for text in ("P1", " p1", "P 1")} == {"8129049dfb32f24c"}
    assert group_key("patient", "007") == group_key("patient", "7.0") != group_key("patient", "70")
