"""The default filter on tissue that is mostly empty."""

import numpy as np
from PIL import Image

from pipelines import wsi
from tests.jobs import run_job
from tests.stained import EOSIN, dyed


def test_fat_is_sampled_but_not_the_blank_insides_of_its_cells(tmp_path):
    y, x = np.indices((1600, 1600))
    walls = (y % 100 < 10) | (x % 100 < 10)
    Image.fromarray(dyed((0.3 * walls, EOSIN))).save(tmp_path / "fat.png", compress_level=1)
    options = {"input": tmp_path / "fat.png", "assume_mpp": 0.5, "stain": "none", "encoding": "png"}
    assert len(run_job(wsi, tmp_path / "large", **options).records) == 36
    small = run_job(wsi, tmp_path / "small", sample_size=64, **options).records
    assert len(small) > 300
    assert all(walls[r["y"] : r["y"] + 64, r["x"] : r["x"] + 64].any() for r in small)
