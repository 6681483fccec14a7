import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from imaging_io.errors import UsageError
from tests.label_tables import cohort_settings, labels_of, settle, write_workbook

HEADER = ["slide", "patient", "dx", "grade", "size", "code"]
ROWS = [["a", "P1", "bénin", None, 1.5, "007"], ["b", "P2", " tumour ", 3, 20.0, "012"]]
TEXT = "slide,patient,dx,grade,size,code\na,P1,bénin,,1.5,007\nb,P2, tumour ,3,20,012\n"
LABELS = {
    "a": {"dx": "bénin", "grade": None, "size": 1.5, "code": "007"},
    "b": {"dx": "tumour", "grade": 3, "size": 20.0, "code": "012"},
}


def from_sheet(folder, rows, names, **flags):
    return settle(folder, None, names, labels_csv=write_workbook(folder / "t.xlsx", first=rows), **flags)


def test_a_workbook_and_parquet_give_what_the_csv_gives(tmp_path):
    columns = dict(zip(HEADER, map(pa.array, zip(*ROWS, strict=True)), strict=True))
    columns |= {"dx": columns["dx"].dictionary_encode(), "vector": [[1], [2]], "__index_level_0__": [4, 5]}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    untidy = [["Cohort of 2021"], [], *([None, *row] for row in (HEADER, ROWS[0], [], HEADER, ROWS[1]))]
    plain = settle(tmp_path, TEXT, ["a", "b"])
    assert labels_of(plain) == LABELS
    for cohort in (
        from_sheet(tmp_path, [HEADER, *ROWS], ["a", "b"]),
        from_sheet(tmp_path, untidy, ["a", "b"]),
        settle(tmp_path, None, ["a", "b"], labels_csv=tmp_path / "t.parquet"),
    ):
        assert (cohort.slides, cohort.features, cohort.facts) == (plain.slides, plain.features, plain.facts)


def test_the_first_sheet_on_show_or_the_named_one(tmp_path):
    sheets = {name: [["slide", "g"], ["a", number]] for number, name in enumerate(["old", "new", "2021, final"])}
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "t.xlsx", **sheets))
    book["old"].sheet_state = "hidden"
    book.save(path)
    assert labels_of(settle(tmp_path, None, ["a"], labels_csv=path)) == {"a": {"g": 1}}
    assert labels_of(settle(tmp_path, None, ["a"], labels_csv=path, labels_sheet="2021, Final")) == {"a": {"g": 2}}
    with pytest.raises(UsageError, match=r"no sheet third.*old, new"):
        settle(tmp_path, None, ["a"], labels_csv=path, labels_sheet="third")
    for flags in ({}, {"label_key": "name"}):
        with pytest.raises(UsageError, match=r"The sheet new of .* can name another: old, 2021, final"):
            settle(tmp_path, None, ["b"], labels_csv=path, **flags)
    with pytest.raises(UsageError, match="names 0 workbook"):
        settle(tmp_path, TEXT, ["a"], labels_sheet="new")


def test_a_cell_merged_downwards_holds_for_each_of_its_rows(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", s=[["slide", "g", "ok"], ["a", 1, True], ["b", None, False]])
    book = openpyxl.load_workbook(path)
    book["s"].merge_cells("B2:B3")
    book.save(path)
    labels = labels_of(settle(tmp_path, None, ["a", "b"], labels_csv=path))
    assert labels == {"a": {"g": 1, "ok": "TRUE"}, "b": {"g": 1, "ok": "FALSE"}}


def test_an_error_cell_is_named_and_not_taken_for_an_empty_one(tmp_path):
    with pytest.raises(UsageError, match=r"row 5, column size: the cell \('#DIV/0!'\)"):
        from_sheet(tmp_path, [["slide", "size"], ["a", 1.5], [], ["b", 2.5], ["c", "#DIV/0!"]], ["a"])


def test_ids_that_became_numbers_or_dates_match_where_that_is_certain(tmp_path):
    rows = [["slide", "g"], [7, 1], [12000, 2], [1.1, 3], [datetime.date(2021, 3, 4), 4], ["8", 5], [10**14 + 1, 6]]
    cohort = from_sheet(tmp_path, rows, ["007", "12E3", "1.10", "2021-03-04", "008", "100000000000001"])
    assert [slide.labels["g"] for slide in cohort.slides] == [1, 2, 3, 4, None, 6]
    pq.write_table(pa.table({"slide": [7.0, None], "g": [1, 2]}), tmp_path / "t.parquet")
    assert labels_of(settle(tmp_path, None, ["007"], labels_csv=tmp_path / "t.parquet")) == {"007": {"g": 1}}
    with pytest.raises(UsageError, match="row 2: slide is stored as a number, which fits several ids"):
        from_sheet(tmp_path, rows, ["007", "7"])


@pytest.mark.parametrize(
    ("cell", "name", "cause"),
    [(datetime.date(2021, 3, 1), "3-21", "a date"), (1234567890123450.0, "1234567890123450", "only 15 digits")],
)
def test_other_such_ids_are_named_as_the_cause(tmp_path, cell, name, cause):
    rows, said = [["slide", "g"], ["a", 1], [cell, 1]], f"t.xlsx, row 3, are stored as .*{cause}"
    cohort = from_sheet(tmp_path, rows, ["a", name])
    assert list(labels_of(cohort)) == ["a"] and any(cause in note for note in cohort.facts["notes"])
    with pytest.raises(UsageError, match=said):
        from_sheet(tmp_path, rows, [name])
    with pytest.raises(UsageError, match=said):
        from_sheet(tmp_path, rows, ["a", name], unlabelled="zero")


@pytest.mark.parametrize(("start", "cause"), [(b"PK\3\4", "damaged workbook"), (b"PAR1", "cannot be read as Parquet")])
def test_a_damaged_file_is_refused(tmp_path, start, cause):
    with pytest.raises(UsageError, match=cause):
        settle(tmp_path, start + bytes(100), ["a"])


def test_a_stray_cell_in_the_far_corner_is_refused(tmp_path):
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "t.xlsx", s=[HEADER, *ROWS]))
    book["s"]["XFD1048576"] = "x"
    book.save(path)
    with pytest.raises(UsageError, match="over 100 million cells"):
        settle(tmp_path, None, ["a"], labels_csv=path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_refusal_of_another_encoding_names_the_value_that_reads_it(tmp_path, encoding):
    data = f"Étude,,,,,\n{TEXT}".encode(encoding)
    with pytest.raises(UsageError, match=f"--labels_encoding={encoding},"):
        settle(tmp_path, data, ["a", "b"])
    assert labels_of(settle(tmp_path, data, ["a", "b"], labels_encoding=encoding)) == LABELS


def test_an_encoding_that_does_not_exist_is_refused():
    with pytest.raises(UsageError, match="not known"):
        cohort_settings(labels_csv="t.csv", labels_encoding="hex")


@pytest.mark.parametrize("first", ["s1,,,", "s1,x,,", "Our slides,,,\ns1,,,"])
def test_a_sparse_first_row_of_a_table_with_no_header_is_kept(tmp_path, first):
    cohort = settle(tmp_path, f"{first}\ns2,x,1,2\ns3,y,3,4\n", ["s1", "s2"], label_columns="slide,a,b,c")
    assert [labels["b"] for labels in labels_of(cohort).values()] == [None, 1]
