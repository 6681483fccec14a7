import pytest

from imaging_io.annotations.classes import RegionClasses
from imaging_io.errors import UsageError


def test_patterns_match_in_any_case_and_a_later_class_wins():
    classes = RegionClasses.parse(["tumour=GTV*|ctv", "node=gtv_n?", "Ignore*", "Tumour=mass"])
    regions = ["gtv_Mass", "CTV ", "GTV_N1", "ignore*", "Ignored", "Mass", "Body"]
    expected = ["tumour", "tumour", "node", "Ignore*", None, "tumour", None]
    assert [classes.class_of(name) for name in regions] == expected
    assert classes.of_mask(regions) == ("background", "tumour", "node", "Ignore*")


def test_without_rules_every_name_is_a_class():
    assert RegionClasses().of_mask(["b", "a", "b"]) == ("background", "a", "b")
    with pytest.raises(UsageError, match="up to 255 classes, not 256"):
        RegionClasses().of_mask(map(str, range(256)))


@pytest.mark.parametrize("item", ["=GTV", "tumour=", "tumour=a||b"])
def test_an_empty_name_or_pattern_is_refused(item):
    with pytest.raises(UsageError, match="NAME=PATTERN"):
        RegionClasses.parse([item])
