"""Which resolution a slide has, and what is done with one that misses the target."""

import numpy as np
import pytest
from PIL import Image

from pipelines import wsi
from tests.jobs import run_job
from tests.slide_files import picture, psnr, write_svs

AS_STORED = {"stain": "none", "tissue_filter": "none", "encoding": "raw", "sample_size": 128}


def test_a_stated_power_beats_the_flag_and_the_table_beats_both(tmp_path):
    (slides := tmp_path / "slides").mkdir()
    for name, power in ("silent", None), ("power", 40), ("listed", 40):
        write_svs(slides / f"{name}.svs", picture(256, 256), mpp=None, power=power)
    (table := tmp_path / "labels.csv").write_text("slide,mpp,grade\nsilent,,1\npower,,1\nlisted,0.495,2\n")
    out = run_job(wsi, tmp_path / "out", input=slides, labels_csv=table, assume_mpp=0.5, **AS_STORED)
    assert {
        name: (float(row["slide_mpp"]), row["mpp_origin"], row["records"]) for name, row in out.sources.items()
    } == {
        "silent.svs": (0.5, "assumed", "4"),
        "power.svs": (0.25, "objective power", "1"),
        "listed.svs": (0.495, "table", "4"),
    }


@pytest.mark.parametrize(("mpp", "side"), [(0.5, 128), (0.25, 256), (0.3, 213)])
def test_records_and_sources_place_a_sample_on_the_slide(tmp_path, mpp, side):
    path = write_svs(tmp_path / "one.svs", picture(600, 300), mpp=mpp)
    out = run_job(wsi, tmp_path / "out", input=path, **AS_STORED)
    names = "level0_size", "level0_width", "level0_height"
    assert {tuple(int(row[name]) for name in names) for row in (*out.records, out.sources["one.svs"])} == {
        (side, 600, 300)
    }
    assert sorted({record["x"] for record in out.records})[:2] == [0, side]


def test_a_scan_is_enlarged_by_up_to_a_tenth(tmp_path):
    (slides := tmp_path / "slides").mkdir()
    pixels, resolutions = picture(480, 240), {"near": 0.515, "limit": 0.55, "beyond": 0.56}
    for name, mpp in resolutions.items():
        write_svs(slides / f"{name}.svs", pixels, mpp=mpp, codec="deflate")
    out = run_job(wsi, tmp_path / "out", expect=3, input=slides, **AS_STORED)
    assert out.verdicts["beyond.svs"] == ("failed", "too_coarse")
    assert [out.sources[name]["records"] for name in ("near.svs", "limit.svs")] == ["3", "8"]
    for record in out.records:
        x, y, side = record["x"], record["y"], 128 * 0.5 / resolutions[record["slide_id"]]
        expected = Image.fromarray(pixels).resize((128, 128), Image.Resampling.LANCZOS, (x, y, x + side, y + side))
        assert record["mpp"] == pytest.approx(0.5)
        assert psnr(record["image"], np.asarray(expected)) > 45
