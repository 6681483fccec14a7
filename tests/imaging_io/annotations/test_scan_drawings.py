"""Contours against Shapely's test of each pixel's centre, and SEG against what highdicom was given to write."""

import numpy as np
import pydicom
import pytest
import shapely
from pydicom import uid

from imaging_io import storage
from imaging_io.annotations import contours, rtstruct, seg_frames
from imaging_io.annotations.drawing import Planes
from imaging_io.annotations.scan_files import blaming, kind_of, open_drawing
from imaging_io.dicom import items
from imaging_io.errors import SourceError
from tests.scan_annotations import placed_series, square, write_rtstruct, write_seg

SHAPE = (15, 13)  # so that binary frames end within a byte
PLANES = Planes(np.array([[(0, 0, z), (0, 1, 0), (1, 0, 0)] for z in (0, 2, 4, 6)], float), SHAPE, np.ones((4, 2)))
ROWS, COLUMNS = np.indices(SHAPE)
SPECKS = np.random.default_rng(0).random((4, *SHAPE, 2)) < 0.3
SPECKS[1] = SPECKS[2, ..., 1] = False  # whose frames are omitted


def read(path, planes=PLANES):
    """Each region's voxels by name, and the fit."""
    file = storage.stat(str(path))
    with blaming(file):
        drawing = open_drawing(file, kind_of(file))
        found = {name: np.zeros((len(planes.vectors), *SHAPE), bool) for name in drawing.names.values()}
        for at, regions in enumerate(drawing.regions(planes, drawing.names)):
            for number, (top, left, inside) in regions:
                found[drawing.names[number]][at, top : top + inside.shape[0], left : left + inside.shape[1]] |= inside
        return found, drawing.fit(planes, drawing.names)


def drawn(tmp_path, *outlines, **options):
    found, fit = read(write_rtstruct(tmp_path / "rs.dcm", 1, {"a": outlines}, **options))
    return found["a"], fit


def covered(outline):
    return shapely.intersects_xy(shapely.Polygon(np.array(outline)[:, :2]), COLUMNS, ROWS)


@pytest.mark.parametrize("on_centres", [False, True])
def test_a_pixel_is_inside_when_its_centre_is(tmp_path, on_centres):
    rng, outlines = np.random.default_rng(1), {}
    while len(outlines) < 40:  # stars, which may reach beyond the image
        angles = np.sort(rng.uniform(0, 2 * np.pi, 9))
        points = rng.uniform(2, 11, 2) + rng.uniform(1, 9, (9, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
        points = np.column_stack([points.round(0 if on_centres else 5), np.full(9, 2)])
        if shapely.Polygon(points).is_valid:
            outlines[str(len(outlines))] = [points]
    found, _ = read(write_rtstruct(tmp_path / "rs.dcm", 1, outlines))
    for name, (outline,) in outlines.items():
        assert np.array_equal(found[name][1], covered(outline))
        assert not found[name][[0, 2, 3]].any()


def test_a_hole_is_cut_and_an_island_in_it_stays(tmp_path):
    outer, hole, island = square(0, 0.5, 0.5, 11), square(0, 2.5, 2.5, 7), square(0, 4.5, 4.5, 2)
    mask, _ = drawn(tmp_path, island, outer, hole[::-1], outer)
    assert np.array_equal(mask[0], covered(outer) & ~covered(hole) | covered(island))


def test_a_keyhole_is_a_hole(tmp_path):
    outer, hole = square(0, 0.5, 0.5, 11), square(0, 2.5, 2.5, 7)
    mask, _ = drawn(tmp_path, [*outer, outer[0], hole[0], *hole[::-1]])
    assert np.array_equal(mask[0], covered(outer) & ~covered(hole))


def test_contours_that_overlap_add_up_unless_they_say_xor(tmp_path):
    one, other = square(0), square(0, 3.5, 3.5)
    assert np.array_equal(drawn(tmp_path, one, other)[0][0], covered(one) | covered(other))
    mask, _ = drawn(tmp_path, ("CLOSEDPLANAR_XOR", one), ("CLOSEDPLANAR_XOR", other))
    assert np.array_equal(mask[0], covered(one) ^ covered(other))


def test_a_traced_mask_comes_back_whole(tmp_path):
    import cv2

    ring = np.isin(np.hypot(ROWS - 7, COLUMNS - 6).round(), (0, 3, 4, 5))
    traced, _ = cv2.findContours(ring.astype(np.uint8), cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
    mask, _ = drawn(tmp_path, *([(x, y, 0) for x, y in outline[:, 0]] for outline in traced))
    assert np.array_equal(mask[0], ring)


def test_skipped_planes_stay_empty_and_what_is_left_out_is_counted(tmp_path):
    closed_by_hand = ("OPEN_PLANAR", [*square(4), square(4)[0]])
    mask, fit = drawn(
        tmp_path, square(0), closed_by_hand, ("OPEN_PLANAR", square(6)), ("POINT", [(1, 1, 2)]), square(9)
    )
    assert mask.sum(axis=(1, 2)).tolist() == [16, 0, 16, 0]
    assert fit.counts == {
        "left_out_points_and_open_contours": 2,
        "left_out_contours_off_slices": 1,
        "skipped_planes": 1,
    }
    assert len(fit.warnings) == 3


def test_of_contours_on_thinner_slices_the_nearest_counts(tmp_path):
    mask, fit = drawn(tmp_path, square(1.4, 0.5, 0.5, 9), square(2.1), square(2.8, 0.5, 0.5, 9))
    assert mask.sum(axis=(1, 2)).tolist() == [0, 16, 0, 0]
    assert fit.needs_reference


@pytest.mark.parametrize("undefined", [False, True])
@pytest.mark.parametrize("syntax", uid.UncompressedTransferSyntaxes)
def test_every_encoding_of_a_structure_set(tmp_path, syntax, undefined):
    path = write_rtstruct(tmp_path / "rs", 1, {"Œsophage": [square(2)]}, syntax=syntax, undefined=undefined)
    assert np.array_equal(read(path)[0]["Œsophage"][1], covered(square(2)))
    data = path.read_bytes()
    for length in range(len(data) - 200, len(data) - 8, 7):
        path.write_bytes(data[:length])
        with pytest.raises(SourceError, match="rs cannot be used"):
            read(path)


def test_a_contour_across_the_slices_is_refused(tmp_path):
    with pytest.raises(SourceError, match="another view"):
        drawn(tmp_path, [(3, 1, 0), (3, 8, 0), (3, 8, 6), (3, 1, 6)])


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (items, "MAX_ITEMS", 2),
        (items, "MAX_ELEMENTS", 20),
        (rtstruct, "MAX_ITEMS", 2),
        (rtstruct, "MAX_POINTS", 11),
        (rtstruct, "MAX_REGIONS", 0),
        (contours, "MAX_CROSSINGS", 7),
        (contours, "MAX_BOXED_PIXELS", 15),
    ],
)
def test_limits_of_a_structure_set(tmp_path, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(SourceError, match=f"than the limit of {value}\\."):
        drawn(tmp_path, square(0), square(2), square(4))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return placed_series(tmp_path_factory.mktemp("ct"), 1, shape=SHAPE)


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ExplicitVRLittleEndian),
        ("BINARY", uid.ImplicitVRLittleEndian),
        ("FRACTIONAL", uid.ExplicitVRLittleEndian),
        ("FRACTIONAL", uid.RLELossless),
        ("LABELMAP", uid.ExplicitVRLittleEndian),
        ("LABELMAP", uid.RLELossless),
    ],
)
def test_each_kind_of_seg(tmp_path, images, kind, syntax):
    truth = SPECKS.copy()
    truth[..., 0] &= ~truth[..., 1] | (kind != "LABELMAP")
    pixels = np.where(truth, 0.52, 0.48) if kind == "FRACTIONAL" else truth
    found, fit = read(write_seg(tmp_path / "seg", images, pixels, "ab", kind, transfer_syntax_uid=syntax))
    assert np.array_equal(np.stack([found["a"], found["b"]], -1), truth)
    assert list(found) == ["a", "b"]
    assert fit.is_exact


def test_a_deflated_seg_whose_slices_overlap(tmp_path, images):
    seg = pydicom.dcmread(
        path := write_seg(tmp_path / "seg", images, SPECKS[..., 0] & (np.arange(4) == 2)[:, None, None], "a")
    )
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.SliceThickness, measures.SpacingBetweenSlices = 5, None
    seg.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    seg.save_as(path)
    assert read(path)[0]["a"].sum(axis=(1, 2)).tolist() == [0, 0, SPECKS[2, ..., 0].sum(), 0]


def test_frames_that_are_as_far_apart_as_they_are_thick_leave_no_slice_between_empty(tmp_path, images):
    thick = np.array([(0, 0, 1, 0), (0, 1, 0, 0), (-6, 0, 0, 6), (0, 0, 0, 1)])
    seg = pydicom.dcmread(path := write_seg(tmp_path / "seg", images, SPECKS[[3, 0], ..., 0], "a", affine=thick))
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.SliceThickness, measures.SpacingBetweenSlices = 6, None
    seg.save_as(path)
    assert np.array_equal(read(path)[0]["a"], SPECKS[[0, 0, 3, 3], ..., 0])


@pytest.mark.parametrize("kind", ["BINARY", "LABELMAP"])
@pytest.mark.parametrize(
    "affine",
    [
        [(0, 0, 0.7, 1.1), (0, 0.7, 0, 2.2), (-0.9, 0, 0, 5.9)],  # finer
        [(0, 0, -1.7, 11.2), (0, 1.7, 0, 0.2), (4.1, 0, 0, 0.9)],  # coarser, and mirrored
        [(-1.3, 0, 0, 9.1), (0, 0, 1.1, 2.2), (0, -0.9, 0, 6.1)],  # sagittal
        [(0, 0, 1.1, 1.13), (0.6, 0.8, 0, 1.27), (-0.8, 0.6, 0, 2.31)],  # oblique
    ],
)
def test_a_seg_on_a_grid_of_its_own(tmp_path, images, affine, kind):
    affine, values = np.array([*affine, (0, 0, 0, 1)]), np.random.default_rng(2).integers(0, 3, (7, 8, 9), np.uint8)
    values[3] = 0
    found, fit = read(write_seg(tmp_path / "seg", images, values, "ab", kind, affine))
    z, y, x = np.indices((4, *SHAPE)).reshape(3, -1)
    at = np.rint(np.linalg.solve(affine, [x, y, 2 * z, np.ones_like(z)])[:3]).astype(int)
    within = ((at >= 0) & (at < np.reshape(values.shape, (3, 1)))).all(axis=0)
    truth = np.where(within, values[tuple(at * within)], 0).reshape(4, *SHAPE)
    assert np.array_equal(found["a"] + 2 * found["b"], truth)
    assert truth.any() and fit.inside and not fit.is_exact


def test_a_seg_that_is_cut_or_claims_too_many_frames(tmp_path, images):
    seg = pydicom.dcmread(path := write_seg(tmp_path / "seg", images, SPECKS, "ab"))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(SourceError, match="cut short"):
        read(path)
    seg.NumberOfFrames = seg_frames.MAX_ITEMS + 1
    seg.save_as(path)
    with pytest.raises(SourceError, match="more frames than the limit of 100,000"):
        read(path)
