import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imaging_io.errors import UsageError
from imaging_io.tables.cells import to_numbers
from imaging_io.tables.layout import inspect_table
from imaging_io.tables.rows import _count_rows, _ends_inside_quotes, cut_table, read_blocks

ROWS = [{"slide": "007", "grade": "1", "note": "a b"}, {"slide": "1e5", "grade": "2", "note": "c"}]


def read(tmp_path, content, **options):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    layout = inspect_table(str(tmp_path / "t.csv"), **options)
    named = [name for name in layout.columns if not layout.has_header or name not in layout.unnamed]
    return [row for block in read_blocks(layout) for row in block.cells.select(named).to_pylist()]


@pytest.mark.parametrize(
    "content",
    [
        "slide,grade,note\n007,1,a b\n1e5,2,c",
        "\ufeffslide,grade,note\r\n007,1,a b\r\n1e5,2,c\r\n",
        "slide,grade,note\r007,1,a b\r1e5,2,c\r",
        "sep=;\nslide;grade;note\n007;1;a b\n1e5;2;c\n",
        "slide\tgrade\tnote\n007\t1\ta b\n1e5\t2\tc\n",
        "\nslide,grade,note\n\n007,1,a b\n,,\n  \n1e5,2,c\n\n\n",
        "Labels, second batch\nExported today\n\nslide;grade;note\n007;1;a b\n1e5;2;c\n",
        "Cohort é,,\nslide,grade,note\n007,1,a b\n1e5,2,c\n",
        ' slide , grade, note \n007 , 1, "a b"\n"1e5", 2, c\n',
        ",slide,grade,note\n0,007,1,a b\n1,1e5,2,c\n",
        "slide,grade,note\n007,1,a b,\n1e5,2,c,\n",
        "slide,grade,note\n007,1,a b\nslide,grade,note\n1e5,2,c\n",
        "#Slide,Grade,Note\n#STRING,NUMBER,STRING\nslide,grade,note\n007,1,a b\n1e5,2,c\n",
        "slide,grade,note\nbcr_slide,bcr_grade,bcr_note\nCDE_ID:1,CDE_ID:2,CDE_ID:\n007,1,a b\n1e5,2,c\n",
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == ROWS


def test_a_semicolon_beats_a_decimal_comma_in_every_row(tmp_path):
    assert read(tmp_path, "2;0,5\n1;0,25\n")[1] == {"column_1": "1", "column_2": "0,25"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("slide,grade\nSmith,1\n".encode("utf-16"), "not UTF-8"),
        ("slide,grade\nSmithé,1\n".encode("cp1252"), "not UTF-8"),
        (b"PK\3\4Smith", "workbook"),
        ("slide,grade\na,1\n\nb,2\nSmith,3,4\n", r"row 5, has 3 cell\(s\)"),
        ('slide,grade\na,1\nb,"Smith\nc,3\n', "never closed"),
        ("slide,grade,grade\nSmith,1,2\n", "2 columns named grade"),
    ],
)
def test_a_broken_table_is_refused_without_quoting_its_rows(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        read(tmp_path, content)
    assert "t.csv" in str(refusal.value) and "Smith" not in str(refusal.value)


@settings(max_examples=40)
@given(st.lists(st.text('a,"\n', max_size=6).map(lambda text: f"<{text}>"), min_size=30, max_size=40))
def test_pieces_hold_each_row_once_under_its_own_number(tmp_path_factory, notes):
    stream = io.StringIO()
    csv.writer(stream).writerows([("number", "note"), *enumerate(notes, 2)])
    path = tmp_path_factory.mktemp("pieces") / "t.csv"
    path.write_bytes(stream.getvalue().encode())
    layout = inspect_table(str(path))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("imaging_io.tables.rows._BLOCK_BYTES", 40)
        pieces = list(cut_table(layout, 60))
        blocks = [block for piece in pieces for block in read_blocks(piece)]
    assert len(pieces) > 2
    found = [pair for block in blocks for pair in zip(block.rows, block.cells["note"].to_pylist(), strict=True)]
    assert found == list(enumerate(notes, 2))


@settings(max_examples=300)
@given(st.text('a,"\n', max_size=14))
def test_rows_are_counted_as_pythons_reader_cuts_them(text):
    *rows, last = csv.reader(io.StringIO(f"{text}\nend"))
    data = f"{text}\n".encode()
    assert _ends_inside_quotes(data, ",") == (last != ["end"])
    assert _count_rows(data, ",") == len(rows)


@pytest.mark.parametrize("odd_row", ["", ",", "x,note", "inf,c", "NA,c", " 3 ,c", '"3",c', "0x10,c"])
def test_numbers_parsed_at_once_are_those_that_the_text_gives(tmp_path, odd_row):
    (tmp_path / "t.csv").write_text(f"x,note\n0.1, a\n{odd_row}\n-2e3,b\n")
    layout = inspect_table(str(tmp_path / "t.csv"))
    (text,), (quick,) = read_blocks(layout), read_blocks(layout, ["x"])
    np.testing.assert_array_equal(to_numbers(quick.cells["x"]), to_numbers(text.cells["x"]))
    assert (quick.rows.tolist(), quick.cells["note"]) == (text.rows.tolist(), text.cells["note"])
    assert (quick.cells["x"].type == "float64") == ("3" in odd_row)
