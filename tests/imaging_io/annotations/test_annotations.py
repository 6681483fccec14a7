import json
import math

import pytest
import shapely

from imaging_io import storage
from imaging_io.annotations.outlines import MAX_GEOJSON_BYTES, MAX_XML_BYTES, Drawing
from imaging_io.annotations.sidecars import find_sidecar
from imaging_io.errors import SourceError, UsageError
from tests.annotation_files import feature, square, write_aperio, write_asap, write_geojson

OUTER, HOLE, ISLAND = square(0, 0, 100), square(20, 20, 50), square(30, 30, 10)
DRAWN, NEGATIVE = 'Type="0" NegativeROA="0"', 'Type="0" NegativeROA="1"'


def read(path, origin=(0, 0), **options):
    return Drawing(storage.stat(str(path)), origin, **options).areas()


def areas(path, **options):
    return {name: area.area for name, area in read(path, **options).items()}


def test_the_three_formats_agree_on_holes_and_islands(tmp_path):
    expected = shapely.Polygon(OUTER, [HOLE]) | shapely.Polygon(ISLAND)
    for path in (
        write_geojson(tmp_path / "a.geojson", feature("Tumor", OUTER, HOLE), feature("Tumor", ISLAND)),
        write_asap(tmp_path / "b.xml", ("Tumor", OUTER), ("Exclusion", HOLE), ("Tumor", ISLAND)),
        write_aperio(tmp_path / "c.xml", ("Tumor", (DRAWN, OUTER), (NEGATIVE, HOLE), (DRAWN, ISLAND))),
    ):
        [(name, area)] = read(path).items()
        assert name == "Tumor"
        assert area.equals(expected)


def test_only_geojson_counts_from_the_bounds(tmp_path):
    assert read(write_geojson(tmp_path / "a.json", feature("T", OUTER)), (7, 9))["T"].bounds == (7, 9, 107, 109)
    assert read(write_asap(tmp_path / "a.xml", ("T", OUTER)), (7, 9))["T"].bounds == (0, 0, 100, 100)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_geojson_as_a_list_a_feature_or_a_geometry(tmp_path, encoding):
    one = feature(None, OUTER)
    parts = {"type": "MultiPolygon", "coordinates": [[square(0, 0, 80)], [square(200, 0, 60)]]}
    for content in [one], one, one["geometry"], parts, {"type": "GeometryCollection", "geometries": [parts]}:
        (tmp_path / "a.json").write_text(json.dumps(content), encoding)
        assert areas(tmp_path / "a.json") == {"unclassified": 10000}


def test_cells_and_points_are_not_regions(tmp_path):
    point = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [1, 2]}, "properties": None}
    path = write_geojson(tmp_path / "a.json", feature("T", HOLE), feature("T", OUTER, kind="cell"), point)
    assert areas(path) == {"T": 2500}
    assert areas(write_geojson(path)) == {}
    with pytest.raises(SourceError, match="marks no area"):
        read(write_geojson(path, point))


def test_an_outline_that_crosses_itself_keeps_all_that_it_encloses(tmp_path):
    bow = [[0, 0], [100, 100], [100, 0], [0, 100]]
    assert areas(write_asap(tmp_path / "a.xml", ("bow", bow), ("twice", OUTER + OUTER))) == {
        "bow": 5000,
        "twice": 10000,
    }


def test_camelyon_groups_and_decimal_commas(tmp_path):
    ring = [[f"{x},5", y] for x, y in OUTER]
    found = read(write_asap(tmp_path / "a.xml", ("_0", ring), ("_2", HOLE)))
    assert {name: (area.area, area.bounds[0]) for name, area in found.items()} == {"_0": (7500, 0.5)}


@pytest.mark.parametrize(
    ("region", "hole"),
    [("metastases", "normal"), ("Metastases", "Normal"), ("Tumor", "_2"), ("Tumor", "Ignore*"), ("Tumor", "Fold*")],
)
def test_classes_that_stand_for_holes(tmp_path, region, hole):
    shapes = (region, OUTER), (hole, HOLE), ("Stroma", square(200, 0, 10))
    for path in (
        write_asap(tmp_path / "a.xml", *shapes),
        write_geojson(tmp_path / "a.json", *(feature(*shape) for shape in shapes)),
    ):
        assert areas(path) == {region: 7500, "Stroma": 100}
        assert Drawing(storage.stat(str(path))).area_classes() == {region, "Stroma"}
        assert areas(path, named=[hole.upper()]) == {region: 7500, hole: 2500, "Stroma": 100}


def test_normal_is_a_class_like_any_other_without_metastases(tmp_path):
    path = write_asap(tmp_path / "a.xml", ("tumor", OUTER), ("normal", square(200, 0, 10)))
    assert areas(path) == {"tumor": 10000, "normal": 100}


@pytest.mark.parametrize(
    ("frame", "name"),
    [
        (feature("Tumor", OUTER, kind="tmaCore"), "tma_core"),
        (feature(None, OUTER, kind="tma_core"), "tma_core"),
        (feature(None, OUTER, kind=None) | {"id": "TMACoreObject"}, "tma_core"),
        (feature("Region*", OUTER), "Region*"),
    ],
)
def test_frames_are_neither_regions_nor_holes(tmp_path, frame, name):
    across_its_edge = feature("Tumor", square(80, 0, 50))
    nested = frame | {"properties": frame["properties"] | {"childObjects": [across_its_edge]}}
    assert areas(write_geojson(tmp_path / "a.json", frame, across_its_edge)) == {"Tumor": 2500}
    assert areas(write_geojson(tmp_path / "b.json", nested)) == {"Tumor": 2500}
    with pytest.raises(SourceError, match="--roi_classes"):
        read(alone := write_geojson(tmp_path / "c.json", frame))
    assert areas(alone, named=[name]) == {name: 10000}
    assert areas(alone, named=["Tumor"]) == {}


def test_aperio_shapes_and_names(tmp_path):
    path = write_aperio(
        tmp_path / "a.xml",
        ("", ('Type="2"', [[0, 0], [200, 100]]), ('Type="4"', [[0, 0], [500, 500]])),
        ("", ('Type="1" Text="Benign"', OUTER)),
    )
    assert areas(path) == pytest.approx({"layer 1": math.pi * 100 * 50, "Benign": 10000}, rel=1e-3)


def test_a_negative_region_cuts_its_own_layer_or_else_every_one(tmp_path):
    own = write_aperio(tmp_path / "a.xml", ("A", (DRAWN, OUTER), (NEGATIVE, HOLE)), ("B", (DRAWN, OUTER)))
    apart = write_aperio(tmp_path / "b.xml", ("A", (DRAWN, OUTER)), ("B", (DRAWN, OUTER)), ("C", (NEGATIVE, HOLE)))
    assert areas(own) == {"A": 7500, "B": 10000}
    assert areas(apart) == {"A": 7500, "B": 7500}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", ""),
        ("a.json", '{"images": []}'),
        ("a.json", "[" * 100_000),
        ("a.json", json.dumps(feature("T", [[0, 0], [math.inf, 5], [5, 5]]))),
        ("a.xml", "<ASAP_Annotations><Annotations>"),
        ("a.xml", "<svg/>"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(SourceError, match=f"{name} cannot be used") as raised:
        read(tmp_path / name)
    assert raised.value.reason == "bad_annotations"


@pytest.mark.parametrize(("name", "limit"), [("a.json", MAX_GEOJSON_BYTES), ("a.xml", MAX_XML_BYTES)])
def test_a_huge_file_is_refused_unread(name, limit):
    with pytest.raises(SourceError, match="past the limit"):
        Drawing(storage.FileInfo(f"/nowhere/{name}", limit + 1, 0))


def test_files_are_found_by_their_slides_name(tmp_path):
    names = {"a.1": "a.1.xml", "a": "deep/A.SVS.XML", "b": "b_annotations.xml", "\u00e9": "e\u0301.xml", "C": "C.xml"}
    (tmp_path / "deep").mkdir()
    for name in [*names.values(), "c.xml", "d.xml", "deep/d.xml", "ab.txt"]:
        (tmp_path / name).touch()
    for slide_id, name in names.items():
        assert find_sidecar(str(tmp_path), slide_id, (".xml",)).path == str(tmp_path / name)
    assert find_sidecar(str(tmp_path), "ab", (".xml",)) is None
    with pytest.raises(SourceError, match="Both"):
        find_sidecar(str(tmp_path), "d", (".xml",))
    with pytest.raises(UsageError, match="Check the path"):
        find_sidecar(str(tmp_path / "typo"), "a", (".json", ".xml"))


def test_an_accent_typed_apart_from_its_letter_makes_no_second_class(tmp_path):
    shapes = feature("N\xe9crose", square(0, 0, 10)), feature("Ne\u0301crose", square(20, 0, 10))
    areas = read(write_geojson(tmp_path / "a.geojson", *shapes))
    assert {name: area.area for name, area in areas.items()} == {"N\xe9crose": 200}
