"""How soon input past a stated limit is refused, under a cap of 1 GB a process: python -m benchmarks.limits"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from benchmarks.measure import measure, microtome, print_table
from tests.dicom_files import noise, write_dicom, write_series
from tests.slide_files import write_svs

_CAPPED = ["sh", "-c", 'ulimit -d 1000000 && "$@"; case $? in 2|3) ;; *) exit 1;; esac', "sh"]

# What is wrong, the job, its flags, and words that the refusal must hold.
Case = tuple[str, str, dict[str, Any], str]


def _slides(work: Path) -> Iterator[Case]:
    sound, wide = write_svs(work / "a.svs"), write_svs(work / "wide.svs")
    with tifffile.TiffFile(wide, mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[name].overwrite(2_000_000)
    yield "a slide of 2,000,000 pixels a side", "wsi", {"input": wide}, "The limits are"
    (work / "masks").mkdir()
    Image.new("1", (40_000, 40_000)).save(bomb := work / "masks" / "a.png")
    yield "a PNG of 40,000 a side", "wsi", {"input": bomb, "assume_mpp": 0.5}, "past the limit"
    yield "the same as a mask", "wsi", {"input": sound, "masks": bomb.parent}, "at most 80,000,000"
    with (drawn := work / "a.geojson").open("wb") as stream:
        stream.truncate(2**32)
    yield "an annotation file of 4 GB", "wsi", {"input": sound, "annotations": drawn}, "past the limit"
    with (table := work / "quote.csv").open("w") as stream:
        stream.writelines(["slide,note\n", "b,1\n" * 300, 'a,"never closed\n', *["b,1\n" * 10**6] * 100])
    yield "an open quote in a table of 400 MB", "wsi", {"input": sound, "labels_csv": table}, "never closed"


def _dicom(work: Path) -> Iterator[Case]:
    wide = write_dicom(work / "wide.dcm", noise(), Rows=65_535, Columns=65_535)
    yield "a slice of 65,535 a side", "dicom", {"input": wide}, "past the limit"
    frames = write_dicom(work / "frames.dcm", noise(), NumberOfFrames=10**9)
    yield "a billion frames", "dicom", {"input": frames}, "the limit is"
    series = write_series(work, 1)[0].parent
    yield "a volume of 10^12 voxels", "dicom", {"input": series, "unit": "volume", "spacing": 0.001}, "past the limit"


def _pca(work: Path) -> Iterator[Case]:
    names = ",".join(f"x{number}" for number in range(20_000))
    np.savetxt(table := work / "wide.csv", np.eye(5, 20_000), "%d", ",", header=names, comments="")
    yield "PCA of 20,000 columns", "pca", {"input": table}, "the limit is"


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for name, job, flags, words in (*_slides(work), *_dicom(work), *_pca(work)):
            cost = measure([*_CAPPED, *microtome(job, output=work / f"out{len(rows)}", **flags)])
            if words not in cost.output or "Traceback" in cost.output:
                raise SystemExit(f"The refusal of {name} does not say {words!r}:\n{cost.output}")
            rows.append([name, cost.wall, round(cost.peak_mb)])
    print_table(["input", "wall s", "peak MB"], rows)


if __name__ == "__main__":
    main()
