import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from transforms.kernels.grid import Grid

examples = settings(max_examples=80)


@st.composite
def grids(draw):
    sample = draw(st.sampled_from([16, 32, 56]))
    tile = sample * draw(st.integers(1, 3))
    scale = draw(st.just((1, 1)) | st.tuples(st.floats(1 / 1.1, 1.99), st.floats(1 / 1.1, 1.99)))
    origin, extent = draw(st.tuples(*[st.integers(0, 50)] * 2)), draw(st.tuples(*[st.integers(340, 900)] * 2))
    downsample = draw(st.sampled_from([1.0, 2.0, 4.003]))
    return Grid(origin, extent, (downsample,) * 2, scale, tile, sample, draw(st.integers(0, tile // 2)))


def all_tiles(grid):
    return np.arange(np.prod(grid.shape))


@examples
@given(grids())
def test_tiles_are_whole_fill_the_slide_and_do_not_drift(grid):
    boxes = grid.tile_boxes(all_tiles(grid))
    end = np.add(grid.origin, grid.extent)
    step = np.multiply(grid.scale, grid.tile_size - grid.overlap)
    rows, columns = np.divmod(all_tiles(grid), grid.shape[0])
    assert (boxes[:, :2] >= grid.origin).all() and (boxes[:, :2] + boxes[:, 2:] <= end).all()
    assert np.abs(boxes[:, :2] - grid.origin - np.stack([columns, rows], 1) * step).max() < 1
    assert (boxes[-1, :2] + boxes[-1, 2:] + step > end - 1).all()
    width, height = grid.tile_box_size
    assert grid.to_output(np.zeros((height, width, 3), np.uint8)).shape == (grid.tile_size, grid.tile_size, 3)


@examples
@given(grids(), st.integers(1, 400), st.floats(0, 1), st.integers(0, 9), st.booleans())
def test_pieces_hold_each_cell_once_and_no_tile_is_cut(grid, max_tiles, share, seed, prefer_bands):
    cells = grid.cells(all_tiles(grid))
    cells = cells[np.random.default_rng(seed).random(len(cells)) < share]
    pieces = grid.cut(cells, max_tiles, prefer_bands)
    assert sorted(at for piece in pieces for at in piece) == list(range(len(cells)))
    tiles = [set(cells[piece] // grid.samples_per_tile) for piece in pieces]
    assert all(0 < len(some) <= max_tiles for some in tiles)
    assert sum(map(len, tiles)) == len(set(cells // grid.samples_per_tile))


@examples
@given(grids(), st.integers(0, 9))
def test_shares_equal_a_count_of_pixels(grid, seed):
    assume(grid.scale == (1, 1))
    width, height = np.add(grid.origin, grid.extent) // 5 + 1
    mask = np.random.default_rng(seed).random((height, width)) < 0.5
    full = mask.repeat(5, 0).repeat(5, 1)
    expected = [full[y : y + h, x : x + w].mean() for x, y, w, h in grid.tile_boxes(all_tiles(grid))]
    assert grid.tile_shares(mask, np.multiply(grid.downsample, 5)) == pytest.approx(expected, abs=1e-5)


def test_a_spread_reaches_every_part_even_when_the_step_is_a_whole_row():
    grid = Grid((0, 0), (256, 256), (1, 1), (1, 1), 16, 16, 0)
    rows, columns = np.divmod(grid.spread(all_tiles(grid), 16), 16)
    assert len(set(zip(rows // 4, columns // 4, strict=True))) == 16


@pytest.mark.parametrize(("columns", "prefer_bands", "height"), [(600, True, 15), (68, True, 5), (68, False, 15)])
def test_bands_give_way_to_blocks_on_a_disk_or_a_very_wide_slide(columns, prefer_bands, height):
    grid = Grid((0, 0), (16 * columns, 16 * 45), (1, 1), (1, 1), 16, 16, 0)
    assert {len(set(piece // columns)) for piece in grid.cut(all_tiles(grid), 341, prefer_bands)} == {height}
