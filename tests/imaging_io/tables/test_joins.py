import pytest

from imaging_io.errors import UsageError
from tests.label_tables import cohort_settings, labels_of, settle, write_workbook

SLIDES = "FILENAME,PATIENT,stain\na,007,HE\nb,007,PAS\nc,008,HE\nd,009,HE\n"
CLINICAL = [["Patient", "msi"], [7, 1], [8, 0], [10, 2], [11, 2]]


def joined(folder, slides, clinical, names="abcd", order=1, **flags):
    (folder / "slides.csv").write_text(slides)
    paths = [folder / "slides.csv", write_workbook(folder / "clinical.xlsx", first=clinical)]
    return settle(folder, None, list(names), labels_csv=",".join(map(str, paths[::order])), **flags)


def test_only_a_comma_after_an_extension_parts_paths():
    assert cohort_settings(labels_csv="/x/a, b.csv, /y/c.XLSX").labels_csv == ("/x/a, b.csv", "/y/c.XLSX")
    assert cohort_settings(labels_csv=None).labels_csv == ()


@pytest.mark.parametrize("order", [1, -1])
def test_a_table_of_slides_joins_one_of_patients(tmp_path, order):
    cohort = joined(tmp_path, SLIDES, CLINICAL, order=order)
    assert labels_of(cohort) == {
        "a": {"stain": "HE", "msi": 1},
        "b": {"stain": "PAS", "msi": 1},
        "c": {"stain": "HE", "msi": 0},
    }
    assert cohort.features["msi"].classes == (0, 1)
    assert cohort.slides[0].group == cohort.slides[1].group != cohort.slides[2].group
    note = cohort.facts["notes"][1]
    assert f"1 of the 4 rows in {tmp_path}/slides.csv" in note and f"2 of the 4 rows in {tmp_path}/clinical" in note


def test_a_patients_rows_may_differ_only_in_what_is_not_stored(tmp_path):
    clinical = [["patient", "msi", "drug"], [7, 1, "x"], [8, 0, "x"], [7, 1, "y"]]
    assert labels_of(joined(tmp_path, SLIDES, clinical, "a", label_columns="msi")) == {"a": {"msi": 1}}
    with pytest.raises(UsageError, match=r"clinical\.xlsx: rows 2 and 4 .* differ in drug"):
        joined(tmp_path, SLIDES, clinical)


@pytest.mark.parametrize(
    ("slides", "clinical", "cause"),
    [
        (SLIDES, [["case", "g"], [7, 1]], "share no column"),
        (SLIDES, [["patient", "g"], ["X", 1]], "no value in common in PATIENT"),
        (SLIDES, [["stain", "g"], ["HE", 1], ["HE", 2]], "share only stain, which is no id"),
        (SLIDES, [["patient", "stain"], [7, "HE"]], r"slides.csv, row 3, and .*xlsx, row 2, .* differ in stain"),
        (SLIDES + "e,07,HE\n", CLINICAL, "fits several ids"),
        (SLIDES, [[7, 1], [8, 0]], "no header"),
    ],
)
def test_tables_that_do_not_fit_together_are_refused(tmp_path, slides, clinical, cause):
    with pytest.raises(UsageError, match=cause):
        joined(tmp_path, slides, clinical)


def test_a_key_of_several_columns_needs_them_all_to_match(tmp_path):
    text = "batch,name,g\nx,a,1\ny,a,2\nx,b,3\n,c,4\n"
    cohort = settle(tmp_path, text, ["y/a", "y/b", "x/c"], label_key="Batch, name")
    assert labels_of(cohort) == {"y/a": {"g": 2}}
    assert cohort.facts["notes"][0] == "Labels were joined on batch,name, by folder and slide."


def test_a_folder_names_a_slide_only_where_nothing_else_does(tmp_path):
    text = "slide_id,dx\ns1,benign\ns2,tumour\n"
    assert labels_of(settle(tmp_path, text, ["s1/a", "s2/b"])) == {"s1/a": {"dx": "benign"}, "s2/b": {"dx": "tumour"}}
    assert list(labels_of(settle(tmp_path, text, ["s1/s1", "s1/extra"]))) == ["s1/s1"]
    with pytest.raises(UsageError, match="No column"):
        settle(tmp_path, text, ["benign/a", "tumour/b"])


def test_what_a_table_of_positives_leaves_out_gets_zero(tmp_path):
    cohort = settle(tmp_path, "slide,g,kind,mpp\na,2,x,0.5\nb,,y,0.5\n", list("abc"), unlabelled="zero")
    assert labels_of(cohort) == {"a": {"g": 2, "kind": "x"}, "b": {"g": None, "kind": "y"}, "c": {"g": 0, "kind": None}}
    assert cohort.features["g"].classes == (0, 2)
    assert (cohort.slides[2].split, cohort.slides[2].mpp) == ("train", None)


def test_a_bare_list_of_positives_gets_a_label_to_stratify_by(tmp_path):
    flags = {"unlabelled": "zero", "group_by": "slide", "stratify": "label", "folds": 2}
    labels = labels_of(settle(tmp_path, "slide\na\nb\n", list("abcd"), **flags))
    assert [one["label"] for one in labels.values()] == [1, 1, 0, 0]
    assert labels["a"]["fold"] != labels["b"]["fold"] and labels["c"]["fold"] != labels["d"]["fold"]


def test_of_joined_tables_only_the_last_may_leave_sources_out(tmp_path):
    cohort = joined(tmp_path, SLIDES, CLINICAL, "ade", unlabelled="zero")
    assert labels_of(cohort) == {"a": {"stain": "HE", "msi": 1}, "d": {"stain": "HE", "msi": 0}}
    listed = joined(tmp_path, SLIDES, [["patient"], [8]], unlabelled="zero")
    assert [one["label"] for one in labels_of(listed).values()] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("slide,g,split\na,1,test\n", {"group_by": "slide"}, "b.svs has no row .* no split"),
        ("slide,g,patient\na,1,P\n", {"folds": 2}, "patient of /slides/b.svs is not known"),
        ("slide,g,site\na,1,S\n", {"folds": 2, "group_by": "site"}, "b.svs has no row .* no site"),
        ("slide,label\na,yes\n", {}, "needs a label of numbers"),
    ],
)
def test_zero_makes_up_nothing_else(tmp_path, text, flags, cause):
    with pytest.raises(UsageError, match=cause):
        settle(tmp_path, text, list("ab"), unlabelled="zero", **flags)


def test_sources_with_no_row_are_named_before_too_few_groups(tmp_path):
    with pytest.raises(UsageError, match=r"^3 of the 4 slides or series have no row .* /slides/b\.svs.*--folds=3"):
        settle(tmp_path, "slide,patient,g\na,P1,1\n", list("abcd"), folds=3)


@pytest.mark.parametrize("missing", ["NA", "[not available]", "lost"])
def test_rows_that_lack_a_uid_are_not_joined_to_each_other(tmp_path, missing):
    slides = f"slide,StudyInstanceUID\na,1.2.1\nb,{missing}\n"
    clinical = [["StudyInstanceUID", "msi"], ["1.2.1", 0], [missing, 1]]
    assert labels_of(joined(tmp_path, slides, clinical, "ab", na_values="Lost")) == {"a": {"msi": 0}}
