"""The slides that the benchmarks read, made once by make_slide.py and kept."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import tifffile

from pipelines.demo_slides import draw_tissue, write_svs
from tests.annotation_files import feature, write_geojson

FULL = "--size 60000 45000"
# Only 40x was tuned on; the others have seeds of their own.
RECIPES = {
    "tiny": "--size 4800 4800 --tissue 0.6 --seed 9",
    "40x": f"{FULL} --seed 1",
    "20x": f"{FULL} --power 20 --tissue 0.15 --seed 2",
    "0.2275": f"{FULL} --mpp 0.2275 --seed 3",
    "ycbcr": f"{FULL} --codec ycbcr --tile 256 --seed 4",
    "jpeg2000": "--size 30000 22000 --codec jpeg2000 --tile 256 --seed 5",
    "jpeg2000 ycbcr": "--size 30000 22000 --codec jpeg2000_ycbcr --tile 256 --seed 5",
    "medium": "--size 30000 22000 --seed 12",
    "classic": "--size 16384 12288 --power 20 --seed 6",
    "biopsy": "--size 12000 6000 --tissue 0.25 --seed 7",
    "one level": "--size 40000 30000 --one_level --seed 10",
    "speck": "--size 1200 1200 --tissue 0.6 --seed 11",
    "huge": "--size 150000 100000 --seed 8",
}


def slide(folder: Path, name: str) -> Path:
    path = folder / f"{name}.svs"
    if not path.with_suffix(".mask.png").exists():  # written last
        print(f"Making {path}", file=sys.stderr)
        maker = [sys.executable, "-m", "benchmarks.make_slide"]
        subprocess.run([*maker, _tissue_source(folder), path, *RECIPES[name].split()], check=True)
    return path


def cohort(folder: Path, name: str, count: int) -> Path:
    """A folder of that many links to one slide."""
    original, copies = slide(folder, name), folder / f"{name}-x{count}"
    copies.mkdir(exist_ok=True)
    for number in range(count):
        if not (link := copies / f"{name}-{number:05}.svs").exists():
            os.link(original, link)
    return copies


def as_ndpi(folder: Path, name: str) -> Path:
    original, path = slide(folder, name), folder / f"{name}-hamamatsu.ndpi"
    if not path.exists():
        partial = path.with_suffix(".partial")
        subprocess.run([sys.executable, "-m", "benchmarks.make_ndpi", original, partial], check=True)
        partial.rename(path)
    return path


def as_frames(folder: Path, name: str, suffix: str) -> Path:
    """As `.bif` or `.mrxs`."""
    original, path = slide(folder, name), folder / f"{name}-frames{suffix}"
    if not path.exists():
        subprocess.run([sys.executable, "-m", "benchmarks.make_frames", original, path], check=True)
    return path


def for_openslide(folder: Path, name: str) -> Path:
    """The same slide named as an NDPI. Since it is none, it is left to OpenSlide, which goes by the content."""
    original = slide(folder, name)
    if not (link := original.with_suffix(".ndpi")).exists():
        os.link(original, link)
    return link


def annotations(slides: Path) -> Path:
    """A folder with a GeoJSON file for each slide: 200 ragged outlines of 500 points, in three classes."""
    features = [feature(f"class {number % 3}", ring.tolist()) for number, ring in enumerate(_rings(200, 500, 1500))]
    for path in slides.iterdir():
        write_geojson(slides.with_name("drawn") / f"{path.stem}.geojson", *features)
    return slides.with_name("drawn")


def label_images(slides: Path) -> Path:
    """The same outlines as a label image of the slide's own size, in tiles as PANDA's are."""
    folder, rings = slides.with_name("labels"), _rings(200, 500, 1500).astype(np.int32)

    def tiles(height: int, width: int) -> Iterator[np.ndarray]:
        for top in range(0, height, 512):
            band = np.zeros((512, width, 3), np.uint8)
            for number, ring in enumerate(rings):
                cv2.fillPoly(band, [ring], (number % 3 + 1, 0, 0), offset=(0, -top))
            yield from (band[:, left : left + 512] for left in range(0, width, 512))

    def write(target: Path) -> None:
        with tifffile.TiffFile(min(slides.iterdir())) as tiff:
            shape = tiff.pages.first.shape
        tifffile.imwrite(target, tiles(*shape[:2]), shape=shape, dtype="u1", tile=(512, 512), compression="zlib")

    return _for_each_slide(slides, folder, "_mask.tiff", write)


def cells(slides: Path) -> Path:
    """QuPath's export of 500,000 cells without measurements: a cell and its nucleus have 24 vertices each."""

    def write(target: Path) -> None:
        with target.open("w") as stream:
            for number, ring in enumerate(_rings(500_000, 24, 20).round(2)):
                cell = feature(f"class {number % 3}", ring.tolist(), kind="cell")
                stream.write(("," if number else "[") + json.dumps(cell | {"nucleusGeometry": cell["geometry"]}))
            stream.write("]")

    return _for_each_slide(slides, slides.with_name("cells"), ".geojson", write)


def _rings(count: int, vertices: int, radius: float) -> np.ndarray:
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, vertices, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return rng.uniform(0, 45_000, (count, 1, 2)) + circle * rng.normal(radius, radius / 50, (count, vertices, 1))


def _for_each_slide(slides: Path, folder: Path, suffix: str, write: Callable[[Path], None]) -> Path:
    """One file, linked under the name of each of the cohort's slides."""
    folder.mkdir(exist_ok=True)
    first, *others = (folder / f"{path.stem}{suffix}" for path in sorted(slides.iterdir()))
    if not first.exists():
        write(partial := first.with_suffix(".partial"))
        partial.rename(first)
    for other in others:
        if not other.exists():
            other.hardlink_to(first)
    return folder


def _tissue_source(folder: Path) -> Path:
    """The real slide where it is at hand. Drawn tissue is smoother, so it decodes faster."""
    folder.mkdir(parents=True, exist_ok=True)
    if data := os.environ.get("MICROTOME_SAMPLE_DATA"):
        return Path(data, "slides", "CMU-1-Small-Region.svs")
    write_svs(folder / "drawn.svs", draw_tissue(3072, 2304))
    return folder / "drawn.svs"
