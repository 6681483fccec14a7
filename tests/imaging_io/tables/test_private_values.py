import csv
import io

import pytest

from imaging_io.errors import UsageError
from imaging_io.tables.join import Join
from imaging_io.tables.keys import Key
from imaging_io.tables.merge import read_table
from imaging_io.tables.spec import LabelSpec
from tests.label_tables import settle

PRIVATE = [
    ("Pt", "John Smith|Mary Jones|Wei Zhang|Ana Souza"),
    ("Pt", "Tendai Moyo|Siobhán O'Rourke|Yaw van Boateng|Ilkka Väisänen"),
    ("Pt", "Tendai Moyo|Ilkka Väisänen"),
    ("Who", "MOYO, TENDAI|VAISANEN, ILKKA|BOATENG, YAW"),
    ("Who", "Moyo^Tendai|Boateng^Yaw"),
    ("Who", "T. Moyo|Y. Boateng|I. Aho"),
    ("Who", "T.M.|Y.B.|I.A."),
    ("Pt", "Moyo|Boateng|Väisänen|Oyelaran"),
    ("Who", "john moyo|mary aho|yaw boateng"),
    ("Who", "Иванова Мария|Сидоров Пётр|Ким Олег"),
    ("姓名", "王小明|李华|张伟|陈静|刘洋|杨丽|赵磊|黄敏|周杰"),
    ("Reader", "Dr Moyo|Dr Aho"),
    ("Hospital_No", "4839201|1029384|5647382|9081726"),
    ("Hospital_No", "4711|815|2342|9021"),
    ("Hospital_No", "H483920|H102938|K564738|H908172"),
    ("Hospital_No", "4839201|1029384|pending|9081726"),
    ("Hospital_No", "483,920|102,938"),
    ("Fallnummer", "48392.0|10293.0|56473.0|90817.0"),
    ("x1", "1001|1002|1003|1004"),
    ("x1", "0048392|0000293"),
    ("x1", "943 476 5919|401 023 2137"),
    ("x1", "123-45-6789|987-65-4320"),
    ("x1", "+44 20 7946 0958|+44 20 7946 0123"),
    ("x1", "P001|P002|P003"),
    ("x1", "TCGA-A8-A07L|TCGA-BH-A0B3|TCGA-E2-A14X"),
    ("x1", "3f2b8c1e-9d4a-4e7b-a1c2-5d6e7f8a9b0c|0a1b2c3d-4e5f-4a6b-8c7d-9e0f1a2b3c4d"),
    ("Lab_No", "S21-1234|S21-1301|S22-0042"),
    ("Born", "1950-03-14|1962-11-02"),
    ("Born", "1950|1962|1971"),
    ("Geb", "14.03.1950|02.11.1962"),
    ("x1", "3/14/50|11/2/62"),
    ("x1", "14-Mar-1950|2-Nov-1962"),
    ("x1", "March 14, 1950|November 2, 1962"),
    ("x1", "19500314|19621102"),
    ("Contact", "a@example.org|||"),
    ("Home", "12 Mill Lane|4 High Street"),
    ("Diagnosis", "Sections show invasive carcinoma. Margins are clear.|No tumour is seen in the sections examined."),
    ("x1", "please ring her daughter|moved to another ward|recut asked for"),
    ("Comment", "ring daughter|||"),
]
LABELS = [
    ("x1", "benign|tumour|normal|in situ"),
    ("x1", "Benign|InSitu|Invasive|Normal"),
    ("x1", "Invasive Ductal Carcinoma|Invasive Lobular Carcinoma|Normal Breast|Phyllodes Tumor"),
    ("x1", "Luminal A|Luminal B|Basal|HER2"),
    ("x1", "LUAD|LUSC|BRCA|KIRC"),
    ("x1", "Wilms Tumor|Ewing Sarcoma|Hodgkin Lymphoma"),
    ("x1", "Infiltrating duct carcinoma, NOS|Lobular carcinoma, NOS|Adenocarcinoma with mixed subtypes"),
    ("x1", "A|B|C|D"),
    ("x1", "Yes|No"),
    ("x1", "I|II|III|IV"),
    ("x1", "pT1aN0M0|pT2N1M0|pT3N2M1"),
    ("x1", "3+4=7|4+3=7|3+3=6"),
    ("x1", "8500/3|8520/3|8140/3"),
    ("x1", "C50.9|C34.1|C18.7"),
    ("x1", "V600E|L858R|G12D"),
    ("x1", "40-49|50-59|100-199|1000-2000"),
    ("x1", "0|1|2|3"),
    ("x1", "61|47|83|55"),
    ("x1", "1204|365|2890|77"),
    ("x1", "1204|1365|2890|3077"),
    ("x1", "2011|2012|2013"),
    ("x1", "12|48211|950|1302877"),
    ("x1", "0.123456|0.98|10234.5|1e-7"),
    ("pT", "1|2|3|4"),
    ("pT", "pT1|pT2|pT3|pT4"),
    ("Diagnosis", "Barrett|Crohn|Coeliac"),
    ("Hospital", "Radboud|Karolinska|Charité"),
    ("site_id", "101|102|103"),
    ("scanner", "C9600-12|GT450|P1000"),
    ("survival_days", "1204|1210|1233|1250"),
    ("cell_count", "104233|250311|198004|311872"),
    ("No_of_mitoses", "120|340|95|410"),
    ("num_glands", "120|340|95|410"),
    ("Report", "normal|abnormal"),
    ("snomed", "254837009|254838004"),
]


def table_of(columns, repeats=2):
    """The text of a table in which each patient has several slides, and those slides."""
    rows = [row for row in zip(*(cells.split("|") for cells in columns.values()), strict=True) for _ in range(repeats)]
    slides, text = [f"s{number}" for number in range(len(rows))], io.StringIO()
    csv.writer(text).writerows([["slide", *columns], *([slide, *row] for slide, row in zip(slides, rows, strict=True))])
    return text.getvalue(), slides


@pytest.mark.parametrize("repeats", [1, 2, 5])
def test_identifiers_and_free_text_are_left_out(tmp_path, repeats):
    stored = [case for case in PRIVATE if settle(tmp_path, *table_of(dict([case]), repeats)).features]
    assert stored == []


@pytest.mark.parametrize("repeats", [1, 2, 5])
def test_labels_stay(tmp_path, repeats):
    lost = [case for case in LABELS if not settle(tmp_path, *table_of(dict([case]), repeats)).features]
    assert lost == []


def test_the_notes_name_both_sets_of_columns_and_no_cell(tmp_path):
    columns = {"Pt": "John Smith|Mary Jones", "DOB": "1950|1962", "Hospital_No": "4839201|1029384", "grade": "1|2"}
    assert settle(tmp_path, *table_of(columns)).facts["notes"][1:] == [
        "Stored labels: grade.",
        "Left out as private: Pt (names), DOB (by its name), Hospital_No (record numbers). "
        "To choose yourself, pass --label_columns.",
    ]


@pytest.mark.parametrize("flag", ["label_columns", "text_columns", "stratify"])
def test_a_column_that_a_flag_names_is_stored(tmp_path, flag):
    cohort = settle(tmp_path, *table_of({"Reader": "Dr Moyo|Dr Aho"}), **{flag: "reader"})
    assert [feature.classes for feature in cohort.features.values()] == [("Dr Aho", "Dr Moyo")]


def test_a_dataset_that_is_appended_to_settles_what_is_stored(tmp_path):
    (tmp_path / "t.csv").write_text(table_of({"Reader": "Dr Moyo|Dr Aho", "x1": "1|2", "x2": "1|2"})[0])
    spec = LabelSpec((str(tmp_path / "t.csv"),), wanted=("reader", "gone"), withheld=("x1",))
    join = Join(read_table(spec), Key("slide", "slide"))
    assert (list(join.stored), list(join.withheld)) == (["Reader", "x2"], ["x1"])


@pytest.mark.parametrize("cell", ["John Smith", "14.03.1950", "a@example.org"])
def test_a_refusal_quotes_no_stray_cell_that_may_be_private(tmp_path, cell):
    with pytest.raises(UsageError, match="row 4, column score: the cell is not a number"):
        settle(tmp_path, *table_of({"score": f"0.5|0.7|{cell}"}, repeats=1))
