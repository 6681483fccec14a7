import pickle

import numpy as np
import pyarrow as pa
import pytest

from imaging_io.dataset.manifest import Feature
from imaging_io.errors import UsageError
from imaging_io.tables import cells
from imaging_io.tables.join import Join
from imaging_io.tables.keys import Key, choose_key, count_matches
from imaging_io.tables.merge import read_table
from imaging_io.tables.spec import LabelSpec
from tests.label_tables import labels_of, settle

KINDS = ["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "PatientID"]


def column(tmp_path, values, delimiter=",", **flags):
    rows = "".join(f"s{number}{delimiter}{value}\n" for number, value in enumerate(values))
    cohort = settle(tmp_path, f"slide{delimiter}v\n{rows}", [f"s{number}" for number in range(len(values))], **flags)
    return cohort.features["v"], [slide.labels["v"] for slide in cohort.slides]


@pytest.mark.parametrize(
    ("cells", "delimiter", "kind", "values"),
    [
        (["1", "+2", "", "-3"], ",", "int64", [1, 2, None, -3]),
        (["9007199254740993", "1"], ",", "int64", [9007199254740993, 1]),
        (["61", "[Not Available]", "'--", "?", "NaN"], ",", "int64", [61, None, None, None, None]),
        (["1", "0.5", "1e-3", "\N{MINUS SIGN}2"], ",", "float", [1, 0.5, 0.001, -2]),
        (["0,5", "1,234", "2"], ";", "float", [0.5, 1.234, 2]),
        (["None", "chemo", "NA"], ",", "bytes", ["None", "chemo", None]),
        (["b\xe9nin", "be\u0301nin"], ",", "bytes", ["b\xe9nin", "b\xe9nin"]),
        (["007", "12"], ",", "bytes", ["007", "12"]),
        (["1", "2", "3a"], ",", "bytes", ["1", "2", "3a"]),
    ],
)
def test_a_column_takes_the_type_of_its_cells(tmp_path, cells, delimiter, kind, values):
    feature, found = column(tmp_path, cells, delimiter)
    assert (feature.type, found) == (kind, values)


def test_classes_are_sorted_and_more_spellings_can_be_missing(tmp_path):
    assert column(tmp_path, ["3", "-999", "1"], na_values="-999")[0] == Feature("int64", classes=(1, 3), label=True)


@pytest.mark.parametrize(
    ("cells", "delimiter", "cause"),
    [
        (["0.5", "0.7", "#DIV/0!"], ",", "row 4, column v.*not a number"),
        (["1,234", "12"], "\t", "row 2, column v.*decimal mark"),
        (["1.5", "2,5"], ";", "row 3, column v.*decimal mark"),
        (["10%", "20%"], ",", "row 2, column v.*a unit"),
    ],
)
def test_doubtful_numbers_are_refused_unless_asked_for_as_text(tmp_path, cells, delimiter, cause):
    with pytest.raises(UsageError, match=cause):
        column(tmp_path, cells, delimiter)
    assert column(tmp_path, cells, delimiter, text_columns="v")[1] == cells


def test_ids_stay_text_and_match_with_or_without_folder_and_extension(tmp_path):
    text = "file,g\n007,1\n7,2\n1e5.SVS,3\n1.2.840.10,4\nC:\\scans\\B.ome.tif,5\ncafe\u0301,6\n1/20,7\n"
    cohort = settle(tmp_path, text, ["007", "7", "1e5", "1.2.840.10", "b", "caf\u00e9", "20"])
    assert [slide.labels["g"] for slide in cohort.slides] == [1, 2, 3, 4, 5, 6, None]


def test_patient_details_and_steering_columns_are_not_stored_unasked(tmp_path):
    text = (
        "slide_id,filename,Patient ID,Patient Name,DOB,donor,mpp,split,ER status\na,a.svs,P1,Ann,1950,7,0.25,train,+\n"
    )
    cohort = settle(tmp_path, text, ["a"])
    assert labels_of(cohort) == {"a": {"ER status": "+"}} and cohort.slides[0].mpp == 0.25
    chosen = settle(tmp_path, text, ["a"], label_columns="er=er_status,patient_id,slide_id,mpp,split")
    assert labels_of(chosen) == {"a": {"er": "+", "patient_id": "P1"}}


def test_the_summary_names_the_key_once(tmp_path):
    assert settle(tmp_path, "Slide,g\na,1\n", ["a"]).facts["notes"][0] == "Labels were joined on Slide."


def test_repeats_may_agree_or_differ_in_what_is_not_stored(tmp_path):
    cohort = settle(tmp_path, "slide,g,note\na,1,p\nA.svs,1.0,q\nz,2,r\nz,2,s\n,3,t\n", ["a"], label_columns="g")
    assert labels_of(cohort) == {"a": {"g": 1.0}}
    assert "3 of the 5 rows in the label table matched no source." in cohort.facts["notes"]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("slide,g\na,1\nb,1\n\na,2\n", {}, "rows 2 and 5 have the same slide but differ in g"),
        ("slide,patient,g\na,Smith,1\na,Jones,1\n", {}, "differ in patient"),
        ("slide,Height\na,170\n", {}, "label_height=Height"),
        ("slide,position\na,left\n", {}, "cannot be stored as position"),
        ("slide,g\nSmith,1\n", {}, "No column of .* matches"),
        ("slide,g\n", {}, "no rows"),
        ("slide,twin_slide\na,b\nb,a\n", {}, "both match"),
        ("slide,grade\na,1\n", {"label_columns": "grad"}, "Did you mean grade"),
        ("a,1\nb,2\n", {}, "no header"),
        ("slide,mpp\na,fast\n", {}, "row 2: mpp must be"),
        ("slide" + "".join(f",c{n}" for n in range(21)) + "\na" + ",1" * 21, {}, "21 label columns"),
    ],
)
def test_a_table_that_cannot_be_joined_is_refused(tmp_path, text, flags, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        settle(tmp_path, text, ["a", "b"], **flags)
    assert "Smith" not in str(refusal.value)


def test_a_grade_or_a_running_number_is_not_taken_for_the_key(tmp_path):
    cohort = settle(tmp_path, ",slide,g\n0,3,1\n1,1,2\n2,2,2\n", ["1", "2", "3"])
    assert labels_of(cohort) == {"1": {"g": 2}, "2": {"g": 2}, "3": {"g": 1}}


@pytest.mark.parametrize("text", ["a,tumor\nb,normal\nc,tumor\n", "a,tumor,\nb,normal,\nc,tumor,\n"])
def test_label_columns_name_a_table_with_no_header(tmp_path, text):
    assert labels_of(settle(tmp_path, text, ["a"], label_columns="slide,dx")) == {"a": {"dx": "tumor"}}


def test_a_header_whose_name_is_also_a_class_is_a_header(tmp_path):
    assert labels_of(settle(tmp_path, "slide,tumor\na,tumor\nb,normal\n", ["a"])) == {"a": {"tumor": "tumor"}}


@pytest.fixture
def rsna(tmp_path):
    rows = [f"{n // 10:011x}a,{n // 5:011x}b,{n:012x},{int(n % 4 == 0)},{n // 10 % 2}\n" for n in range(40)]
    header = "StudyInstanceUID,SeriesInstanceUID,SOPInstanceUID,pe_present_on_image,negative_exam_for_pe\n"
    (tmp_path / "train.csv").write_text(header + "".join(rows))
    return (str(tmp_path / "train.csv"),)


def files(numbers):
    ids = [(f"{n:012x}", f"{n // 5:011x}b", f"{n // 10:011x}a", "1") for n in numbers]
    return dict(zip(KINDS, zip(*ids, strict=True), strict=True))


def test_counts_from_several_workers_choose_the_finest_key(rsna):
    table = pickle.loads(pickle.dumps(read_table(LabelSpec(rsna))))
    join = Join(table, choose_key(table, [count_matches(table, files([0, 1])), count_matches(table, files([14, 99]))]))
    rows = join.rows({"SOPInstanceUID": [*files([0, 14, 99])["SOPInstanceUID"], None]})
    assert join.key == Key("SOPInstanceUID", "SOPInstanceUID")
    assert list(join.features) == ["pe_present_on_image", "negative_exam_for_pe"]
    assert [tuple(labels.values()) for labels in join.labels(rows)] == [(1, 0), (0, 1), (None, None), (None, None)]
    assert join.unmatched(np.concatenate([rows, rows])).sum() == 38


def test_a_coarser_key_serves_only_for_labels_that_are_constant_within_it(rsna):
    key = Key("StudyInstanceUID", "StudyInstanceUID")
    with pytest.raises(UsageError, match="differ in pe_present_on_image"):
        Join(read_table(LabelSpec(rsna)), key)
    join = Join(read_table(LabelSpec(rsna, columns=(("negative", "negative_exam_for_pe"),))), key)
    rows = join.rows(files([13]))
    assert (join.labels(rows), join.unmatched(rows).sum()) == ([{"negative": 1}], 30)


def test_an_id_has_the_same_hash_alone_as_in_a_column():
    edges = [f"{chr(code)}Ab{chr(code)}" for code in range(128)]
    names = [
        "a/B.OME.tif",
        r"c:\b.svs ",
        "b.svs.dcm",
        ".svs",
        "b\n.svs",
        "a\nb/c.svs",
        "b.png",
        " ",
        "",
        None,
        "\u0130",
    ]
    ids = [*edges, *names]
    assert [cells.id_hashes([one])[0] for one in ids] == cells.id_hashes(pa.array(ids)).tolist()


def test_the_cells_are_not_looked_through_again_for_each_source(tmp_path, monkeypatch):
    (path := tmp_path / "t.csv").write_text("PatientID,age\na,61\nb,47\n")
    table = read_table(LabelSpec((str(path),)))
    assert count_matches(table, {"series": ["x"], "PatientID": ["a"]}).counts == {Key("PatientID", "PatientID"): 1}
    monkeypatch.delattr(cells, "to_numbers")
    assert count_matches(table, {"series": ["b"], "PatientID": ["x"]}).counts == {Key("PatientID", "series"): 1}
