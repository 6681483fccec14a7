import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from imaging_io import storage
from imaging_io.annotations import geojson, outlines
from imaging_io.annotations.label_image import LabelImage
from imaging_io.annotations.outlines import Drawing
from imaging_io.errors import SourceError
from tests.annotation_files import feature, points, square, write_aperio, write_asap, write_geojson, write_label_tiff

LABELS = np.random.default_rng(0).integers(0, 6, (5, 7), np.uint8).repeat(50, 0).repeat(41, 1)
LABELS[:100, :170] = 3
COLUMNS, ROWS = np.arange(1, 287, 3), np.arange(0, 250).repeat(2)


def objects(path, **options):
    boxes, names, unused = Drawing(storage.stat(str(path)), **options).objects
    return list(zip(names, boxes.tolist(), strict=True)), unused


def values(path):
    return next(LabelImage(storage.stat(str(path))).at([(COLUMNS, ROWS)]))


def test_the_three_formats_agree_on_points_and_boxes(tmp_path):
    dots, box = [[1, 2], [3, 4], [9, 2]], square(20, 30, 5)
    asap = write_asap(tmp_path / "b.xml", ("m", dots), ("g", box))
    asap.write_text(asap.read_text().replace("Polygon", "PointSet", 1))
    for path in (
        write_geojson(tmp_path / "a.json", points("m", *dots), feature("g", box)),
        asap,
        write_aperio(tmp_path / "c.xml", ("m", ('Type="5"', dots)), ("g", ('Type="1"', box))),
    ):
        assert objects(path) == ([*(("m", dot * 2) for dot in dots), ("g", [20, 30, 25, 35])], {})


@pytest.mark.parametrize("kind", ["annotation", "cell"])
def test_coordinates_may_be_text_but_must_be_numbers(tmp_path, kind):
    ring = [[str(x), str(y)] for x, y in square(8, 9, 5)]
    assert objects(write_geojson(tmp_path / "a.json", feature("g", ring, kind=kind)))[0] == [("g", [8, 9, 13, 14])]
    for bad in None, np.nan, "n/a":
        with pytest.raises(SourceError, match="not a number of pixels"):
            objects(write_geojson(tmp_path / "a.json", feature("g", [*ring, [bad, 1]], kind=kind)))


def test_an_outline_around_cells_is_no_object_unless_it_is_named(tmp_path):
    cell, tile = feature("T", square(5, 5, 4), kind="cell"), feature("T", square(0, 0, 9), kind="tile")
    around = (feature(name, square(0, 0, 50)) for name in ("T", "Gland", "Region*"))
    path = write_geojson(tmp_path / "a.json", cell, tile, *around)
    unused = {"tiles": 1, "holes_and_frames": 1, "outlines_around_objects": 2}
    assert objects(path, origin=(100, 0)) == ([("T", [105, 5, 109, 9])], unused)
    assert objects(path, named=["t", "gland"])[0] == [("T", [5, 5, 9, 9]), ("Gland", [0, 0, 50, 50])]


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (geojson, "MAX_SHAPES", 2),
        (geojson, "MAX_VERTICES", 14),
        (geojson, "MAX_FEATURE_BYTES", 99),
        (outlines, "MAX_OUTLINES", 2),
    ],
)
def test_too_much_is_refused(tmp_path, monkeypatch, module, limit, value):
    path = write_geojson(tmp_path / "a.json", *[feature("T", square(0, 0, 5))] * 3)
    monkeypatch.setattr(module, limit, value)
    monkeypatch.setattr(geojson, "_BLOCK_BYTES", 40)
    with pytest.raises(SourceError, match=r"a\.json is past the limit"):
        Drawing(storage.stat(str(path))).areas()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("block", [32, 333, 2**20])
def test_a_file_gives_the_same_in_blocks_of_any_size(tmp_path, monkeypatch, block, encoding):
    cells = [feature("\xe9]", square(at, 2 * at, 4), kind="cell") | {"area": np.nan} for at in range(20)]
    around = feature("Gland", square(100, 0, 50))
    around["properties"] |= {"childObjects": cells[:10], "note": '"}\xe9' * 99, "empty": [{}, []]}
    whole = {"features": [around, *cells[10:]], "type": "FeatureCollection"}
    (path := tmp_path / "a.json").write_text(text := json.dumps(whole, indent=9, ensure_ascii=False), encoding)
    monkeypatch.setattr(geojson, "_BLOCK_BYTES", block)
    expected = [("\xe9]", [at, 2 * at, at + 4, 2 * at + 4]) for at in range(20)]
    assert objects(path) == ([*expected, ("Gland", [100, 0, 150, 50])], {})
    comma = text.rindex(",")
    for broken, cause in [
        (text[:comma], "cut short"),
        (text + "]", f"damaged at character {len(text) + 1:,}"),
        (text[:comma] + ";" + text[comma + 1 :], f"damaged at character {comma + 1:,}"),
    ]:
        path.write_text(broken, encoding)
        with pytest.raises(SourceError, match=cause):
            objects(path)


def test_a_scribble_is_refused_and_a_long_freehand_loop_is_not(tmp_path):
    angles = np.linspace(0, 2.1 * np.pi, 5000)
    loop = np.column_stack([np.cos(angles), np.sin(angles)]) * (1000 + 20 * np.sin(7.3 * angles))[:, None]
    path = write_geojson(tmp_path / "a.json", feature("T", loop.tolist()))
    assert Drawing(storage.stat(str(path))).areas()["T"].area == pytest.approx(np.pi * 1e6, rel=0.01)
    write_geojson(path, feature("T", np.random.default_rng(0).permutation(loop).tolist()))
    with pytest.raises(SourceError, match="crossings with itself"):
        Drawing(storage.stat(str(path))).areas()


def test_label_images_of_every_layout_give_their_own_values(tmp_path):
    write_label_tiff(tmp_path / "panda.tiff", LABELS)
    write_label_tiff(tmp_path / "strips.tiff", LABELS, tile=None, rowsperstrip=64, predictor=True)
    tifffile.imwrite(tmp_path / "camelyon.tif", LABELS, tile=(64, 64), compression="lzw")
    tifffile.imwrite(tmp_path / "wide.tif", LABELS.astype(">u2"))
    tifffile.imwrite(
        tmp_path / "planes.tif", [LABELS, 0 * LABELS, 0 * LABELS], photometric="rgb", planarconfig="separate"
    )
    Image.fromarray(LABELS).convert("RGBA").save(tmp_path / "grey.png")
    indexed = Image.fromarray(LABELS)
    indexed.putpalette([40 * value for value in range(6) for _ in "rgb"])
    indexed.save(tmp_path / "palette.png")
    for path in tmp_path.iterdir():
        assert np.array_equal(values(path), LABELS[np.ix_(ROWS, COLUMNS)]), path


def test_an_image_that_holds_no_classes_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "JPEG.tif", LABELS, tile=(64, 64), compression="jpeg")
    tifffile.imwrite(tmp_path / "whole numbers.tif", LABELS / 2)
    Image.fromarray(np.dstack([LABELS, 5 - LABELS, LABELS])).save(tmp_path / "colours.png")
    tifffile.imwrite(cut := tmp_path / "cut short.tif", LABELS, tile=(64, 64))
    cut.write_bytes(cut.read_bytes()[:-9000])
    for path in tmp_path.iterdir():
        with pytest.raises(SourceError, match=f"{path.stem}.*{path.name}"):
            values(path)
