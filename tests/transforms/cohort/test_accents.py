"""A flag means the same whether its accents are one character with their letters, or two."""

import pytest

from tests.label_tables import labels_of, settle
from transforms.slides.region_settings import RegionSettings

WHOLE, APART = "b\xe9nin", "be\u0301nin"
pytestmark = pytest.mark.parametrize(("in_file", "in_flag"), [(WHOLE, APART), (APART, WHOLE)])


def test_a_missing_value(tmp_path, in_file, in_flag):
    cohort = settle(tmp_path, f"slide,kind\na,{in_file}\nb,x\n", "ab", na_values=in_flag)
    assert labels_of(cohort) == {"a": {"kind": None}, "b": {"kind": "x"}}


def test_a_column(tmp_path, in_file, in_flag):
    cohort = settle(tmp_path, f"slide,{in_file}\na,1\n", "a", label_columns=f"kind={in_flag}")
    assert labels_of(cohort) == {"a": {"kind": 1}}


def test_a_class_to_thin(tmp_path, in_file, in_flag):
    cohort = settle(tmp_path, f"slide,kind\na,{in_file}\n", "a", keep_fraction=f"kind:{in_flag}=0.5")
    assert labels_of(cohort) == {"a": {"kind": WHOLE}}


def test_a_class_of_annotations(in_file, in_flag):
    assert RegionSettings(annotations="drawn", roi_classes=in_flag).region_of(in_file)
