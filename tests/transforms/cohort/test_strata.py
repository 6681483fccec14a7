from collections import Counter

import pytest

from imaging_io.errors import UsageError
from tests.label_tables import settle
from transforms.cohort.strata import Strata

NAMES = [f"s{n}" for n in range(80)]
TABLE = "slide,patient,dx,sex,age\n" + "".join(f"s{n},P{n},{'ab'[n % 2]},{'FM'[n // 2 % 2]},{n}.5\n" for n in range(80))


def class_sizes(flag, values):
    strata = Strata(flag, [(value,) for value in values])
    return Counter(strata.of((value,)) for value in values)


def test_measurements_are_cut_and_codes_are_not():
    assert class_sizes("age", [*range(40), None]) == {"Q1": 10, "Q2": 10, "Q3": 10, "Q4": 10, None: 1}
    assert class_sizes("code:2", range(40)) == {"Q1": 20, "Q2": 20}
    assert len(class_sizes("code", range(40))) == 40 and len(class_sizes("code", range(400))) == 4
    assert len(class_sizes("score", [0, 0.5, 1, 1.5, 2])) == 5
    assert class_sizes("days", [*range(12), *[365] * 88]) == {"Q1": 12, "Q2": 88}


def test_each_fold_has_each_combination_in_proportion(tmp_path):
    slides = settle(tmp_path, TABLE, NAMES, stratify="DX, sex", folds=5).slides
    assert set(Counter((one.fold, one.labels["dx"], one.labels["sex"]) for one in slides).values()) == {4}


def test_each_fold_has_each_quantile_in_proportion(tmp_path):
    cohort = settle(tmp_path, TABLE, NAMES, stratify="age,dx", folds=5)
    assert set(Counter((one.fold, one.labels["age"] // 20, one.labels["dx"]) for one in cohort.slides).values()) == {2}
    assert "--stratify cut age into quantiles at 19.5, 39.5, 59.5." in cohort.facts["notes"]


@pytest.mark.parametrize(
    ("flag", "cause"), [("dx:3", "needs numbers"), ("age:1", "2 to 100"), ("dx,sax", "no column sax.*Did you mean sex")]
)
def test_a_wrong_column_is_refused(tmp_path, flag, cause):
    with pytest.raises(UsageError, match=cause):
        settle(tmp_path, TABLE, NAMES, stratify=flag, folds=2)


def test_the_site_comes_from_a_column_or_else_a_barcode(tmp_path):
    patients = [f"TCGA-{site}-000{n}" for site in ("A1", "B6", "C8") for n in range(3)]
    flags = {"group_by": "site", "folds": 3}

    def blocks(text, names):
        folds = [slide.fold for slide in settle(tmp_path, text, names, **flags).slides]
        return [folds.index(fold) for fold in folds]

    by_barcode = [0, 0, 0, 3, 3, 3, 6, 6, 6]
    assert blocks(None, [f"{one}-01Z-00-DX1" for one in patients]) == by_barcode
    assert blocks("slide,patient\n" + "".join(f"s{n},{p}\n" for n, p in enumerate(patients)), NAMES[:9]) == by_barcode
    assert blocks("patient,site\n" + "".join(f"{one},S{one[-1]}\n" for one in patients), patients) == [0, 1, 2] * 3
    with pytest.raises(UsageError, match="no column named site, and no TCGA barcode"):
        blocks(TABLE, NAMES)


def test_an_append_moves_nobody_and_evens_out_the_new_quantiles(tmp_path):
    flags = {"stratify": "age", "folds": 2}
    first = settle(tmp_path, TABLE, NAMES[:40], **flags)
    grown = settle(tmp_path, TABLE, NAMES, {place.group: place for place in first.placements}, **flags).slides
    assert [one.fold for one in grown[:40]] == [one.fold for one in first.slides]
    assert set(Counter((one.fold, one.labels["age"] // 20) for one in grown).values()) == {10}
