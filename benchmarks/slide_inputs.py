"""The slides that the benchmarks read, made once by make_slide.py and kept."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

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


def for_openslide(folder: Path, name: str) -> Path:
    """The same slide under an extension that only OpenSlide reads, which goes by the content."""
    original = slide(folder, name)
    if not (link := original.with_suffix(".ndpi")).exists():
        os.link(original, link)
    return link


def annotations(slides: Path) -> Path:
    """A folder with a GeoJSON file for each slide: 200 ragged outlines of 500 points, in three classes."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 500, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    rings = (rng.uniform(0, 45_000, 2) + circle * rng.normal(1500, 30, (500, 1)) for _ in range(200))
    features = [feature(f"class {number % 3}", ring.tolist()) for number, ring in enumerate(rings)]
    for path in slides.iterdir():
        write_geojson(slides.with_name("drawn") / f"{path.stem}.geojson", *features)
    return slides.with_name("drawn")


def _tissue_source(folder: Path) -> Path:
    """The real slide where it is at hand. Drawn tissue is smoother, so it decodes faster."""
    folder.mkdir(parents=True, exist_ok=True)
    if data := os.environ.get("MICROTOME_SAMPLE_DATA"):
        return Path(data, "slides", "CMU-1-Small-Region.svs")
    write_svs(folder / "drawn.svs", draw_tissue(3072, 2304))
    return folder / "drawn.svs"
