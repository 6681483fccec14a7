"""Seeded damage to many files, through the whole DICOM job."""

import random

import numpy as np
import pytest

from pipelines import dicom
from tests.dicom_files import LOSSLESS, write_series
from tests.jobs import run_job

_NUMBERS = {"SliceThickness": "1.2555", "RescaleSlope": "1.0055", "PixelSpacing": ["0.7555"] * 2, "WindowWidth": 400}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "flags",
    [
        {"neighbors": 1, "window": "header", "size": 8, "tags": "SliceThickness,ImageType,Rows"},
        {"unit": "volume", "dtype": "float32"},
    ],
    ids=["slices", "volumes"],
)
def test_damaged_files_never_stop_the_job(tmp_path, flags):
    rng, paths = random.Random(0), []
    for number, syntax in enumerate(LOSSLESS * 3):
        series = write_series(tmp_path / "in", number, 5, syntax=syntax, WindowCenter=40, **_NUMBERS)
        paths += series
        cut, flipped, exponent = (path.read_bytes() for path in series[2:])
        series[2].write_bytes(cut[: rng.randrange(len(cut))])
        at = rng.randrange(132, min(1100, len(flipped)))
        series[3].write_bytes(flipped[:at] + rng.randbytes(1) + flipped[at + 1 :])
        digits = rng.choice([b"1.2555", b"1.0055", b"0.7555"])
        series[4].write_bytes(exponent.replace(digits, digits[:3] + b"E55"))
    output = run_job(dicom, tmp_path / "out", 3, input=tmp_path / "in", **flags)
    assert sorted(output.verdicts) == sorted(path.name for path in paths)
    assert sum(status == "ok" for status, _ in output.verdicts.values()) >= 2 * len(paths) // 5
    assert all(np.isfinite(record["image"]).all() for record in output.records)
