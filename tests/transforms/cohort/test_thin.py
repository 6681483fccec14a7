import itertools
from collections import Counter
from typing import NamedTuple

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to
from hypothesis import given, settings
from hypothesis import strategies as st

from imaging_io.errors import UsageError
from pipelines.local_runner import LocalRunner
from tests.label_tables import cohort_settings
from transforms import SlideSettings
from transforms.cohort import thin
from transforms.cohort.settings import KeepRule


class Plan(NamedTuple):
    key: str
    split: str
    records: tuple

    def record_ids(self):
        return [name for name, _ in self.records]

    def record_labels(self):
        return [{"PE": value} for _, value in self.records]

    def keep(self, mask):
        return self._replace(records=tuple(itertools.compress(self.records, mask)))


def plan_of(key, classes, split="train"):
    return Plan(key, split, tuple((f"{key}/{number}", value) for number, value in enumerate(classes)))


def counts(*plans):
    return Counter(value for plan in plans for _, value in plan.records)


def test_keep_fraction_thins_one_class_of_train_and_nests():
    plan = plan_of("a", [0] * 4000 + [1] * 200 + [None] * 5)
    few, more = (thin.keep_fraction(plan, [KeepRule("pe", "0", share)], 0) for share in (0.05, 0.2))
    assert 160 < counts(few)[0] < 240 and (counts(few)[1], counts(few)[None]) == (200, 5)
    assert set(few.records) < set(more.records)
    assert few != thin.keep_fraction(plan, [KeepRule("pe", "0", 0.05)], 1)
    held_out = plan._replace(split="test")
    assert thin.keep_fraction(held_out, [KeepRule("pe", "0", 0)], 0) == held_out


def test_a_volume_counts_as_its_highest_slice_label():
    plan = plan_of("a", [[0, 1, 0], [0, 0, None]])
    assert thin.keep_fraction(plan, [KeepRule("pe", "0", 0)], 0).record_ids() == ["a/0"]


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from(["a", "a", "a", "b", "c", None]), max_size=30), max_size=8), st.integers(0, 9))
def test_balance_is_exact_whatever_the_order(classes, seed):
    plans = [plan_of(str(number), values) for number, values in enumerate([["a", "b", "c"], *classes])]
    found = [item for plan in plans for item in thin.count_classes(plan, "pe")]
    quotas = thin.share_quotas(found, "pe", seed)
    assert quotas == thin.share_quotas(found[::-1], "pe", seed)
    before, after = counts(*plans), counts(*(thin.keep_quota(plan, "pe", seed, quotas) for plan in plans))
    assert [after[name] for name in "abc"] == [min(before[name] for name in "abc")] * 3
    assert after[None] == before[None]


def test_one_class_cannot_be_balanced():
    with pytest.raises(UsageError, match="two classes"):
        thin.share_quotas([("a", {0: 5})], "pe", 0)


def test_a_refusal_is_left_for_the_launcher(tmp_path):
    flags = SlideSettings(input="in", output=tmp_path, balance="pe")
    with pytest.raises(UsageError), beam.Pipeline(LocalRunner(1)) as pipeline:
        pipeline | beam.Create([plan_of("a", [0, 0])]) | thin.Thin(flags)
    assert "two classes" in (tmp_path / "_work/refusal.txt").read_text()


def test_the_transform_balances_what_keep_fraction_left(tmp_path):
    plans = [plan_of("a", [0] * 30 + [2] * 9), plan_of("b", [0] * 10 + [1] * 4), plan_of("c", [0] * 7, "test")]
    with beam.Pipeline(LocalRunner(1)) as pipeline:
        made = pipeline | beam.Create(plans)
        assert made | thin.Thin(cohort_settings()) is made
        kept = made | "Both" >> thin.Thin(
            SlideSettings(input="in", output=tmp_path, keep_fraction="pe:2=0", balance="pe")
        )
        classes = kept | beam.FlatMap(lambda plan: [f"{plan.split} {value}" for _, value in plan.records])
        assert_that(classes, equal_to(["train 0"] * 4 + ["train 1"] * 4 + ["test 0"] * 7))
