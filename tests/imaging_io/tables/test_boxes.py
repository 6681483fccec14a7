import pytest

from imaging_io.errors import UsageError
from imaging_io.tables.boxes import place_columns
from imaging_io.tables.join import join_ids
from imaging_io.tables.merge import read_table
from imaging_io.tables.spec import LabelSpec


def read(folder, text, columns, **spec):
    """The join, and the boxes and labels of the images a, b and c."""
    (folder / "t.csv").write_text(text)
    ids = {"slide": list("abc")}
    join = join_ids(
        read_table(LabelSpec((str(folder / "t.csv"),), box_columns=tuple(columns.split(",")), **spec)), [ids]
    )
    rows = join.rows(ids)
    return join, [(found.corners.tolist(), found.classes) for found in join.boxes(rows)], join.labels(rows)


def test_an_image_has_the_boxes_of_all_its_rows(tmp_path):
    text = "image_id,x,y,width,height,Target\na,10,20,5,6,1\nb,,,,,0\nz,1,1,1,1,1\nA,1.5,2,3,4,1\n"
    _, boxes, labels = read(tmp_path, text, "x,y,width,height", zero=True)
    assert boxes == [([[10, 20, 15, 26], [1.5, 2, 4.5, 6]], [None, None]), ([], []), ([], [])]
    assert labels == [{"Target": 1}, {"Target": 0}, {"Target": 0}]


@pytest.mark.parametrize(
    ("columns", "corners"),
    [
        ("x0,y0,x1,y1", [10, 20, 30, 40]),
        ("X1,Y1,X2,Y2", [10, 20, 30, 40]),
        ("p,q,r,s", [10, 20, 30, 40]),
        ("xmin,xmax,ymin,ymax", [10, 30, 20, 40]),
        ("top,left,bottom,right", [20, 10, 40, 30]),
        ("bbox_x,bbox_y,bbox_w,bbox_h", [10, 20, 40, 60]),
        ("x_center,y_center,w,h", [-5, 0, 25, 40]),
    ],
)
def test_the_names_say_what_the_four_numbers_are(tmp_path, columns, corners):
    assert read(tmp_path, f"image_id,{columns}\na,10,20,30,40\n", columns)[1][0] == ([corners], [None])


def test_a_fifth_column_is_each_boxs_class(tmp_path):
    text = "image_id,kind,x0,y0,x1,y1\na,nodule,1,2,3,4\nb,No finding,,,,\na,mass,5,6,7,8\n"
    join, boxes, _ = read(tmp_path, text, "x0,y0,x1,y1,kind")
    assert [classes for _, classes in boxes] == [["nodule", "mass"], [], []]
    assert (join.box_classes(), join.stored) == (("mass", "nodule"), {})
    with pytest.raises(UsageError, match=r"rows 2 and 4 .* differ in kind.* last in --box_columns"):
        read(tmp_path, text, "x0,y0,x1,y1")


@pytest.mark.parametrize(
    ("columns", "cells", "cause"),
    [
        ("x0,y0,x1,y1", "1,2,,4", "row 2, fills only some"),
        ("x0,y0,x1,y1", "1,2,wide,4", "row 2, has no plain number in x1"),
        ("x0,y0,x1,y1", "10,20,5,6", "ends before it starts"),
        ("x0,y0,x1,y1", "0.1,0.2,0.5,0.6", "shares of the image"),
        ("x,y,dx,dy", "1,2,3,4", "does not say whether"),
        ("x0,y0,x1,y1,kind", "1,2,3,4,", "no class in kind"),
        ("x,y", "1,2", "takes four columns"),
    ],
)
def test_a_doubtful_box_is_refused(tmp_path, columns, cells, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, f"image_id,{columns}\na,{cells}\n", columns)


def test_columns_that_look_like_a_box_or_a_point():
    for names in (
        ["xmin", "ymin", "xMax", "y_max"],
        ["x", "y", "width", "height"],
        ["Centroid X", "Centroid Y"],
        ["bbox"],
    ):
        assert place_columns(["age", *names, "grade"]) == names
    assert place_columns(["y", "height", "width", "sex", "max_size"]) == place_columns(["left", "right"]) == []
