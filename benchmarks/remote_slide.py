"""Counts the requests and bytes with which the slide job reads one slide from an object store on loopback.

    python -m benchmarks.remote_slide SLIDE.svs [--store s3|gs] [flags of pipelines.wsi]

The bytes are compared with the least that any reader needs: the stored tiles under the samples, and the mask level.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tifffile

from imaging_io import open_dataset, storage
from tests.object_stores import object_store

MOST_REQUESTS, MOST_BYTES = 200, 1.5
MASK_SIDE = 1000  # the smallest level at least this long is taken for the mask's


def least_bytes(slide: Path, dataset: str, mpp: float) -> tuple[int, int]:
    """Of the tiles under the samples, in the coarsest level that is fine enough, and of the mask level."""
    samples = open_dataset(dataset).index.select(["x", "y", "mpp", "width"]).to_pylist()
    with tifffile.TiffFile(slide) as tiff:
        levels = [level.keyframe for level in tiff.series[0].levels]
        scales = {levels[0].imagewidth / level.imagewidth: level for level in levels}
        scale = max(scale for scale in scales if scale * mpp <= samples[0]["mpp"] * 1.02)
        level, tiles = scales[scale], set()
        for sample in samples:
            side = round(sample["width"] * sample["mpp"] / mpp)
            rows, columns = (
                range(int(start / scale) // tile, int((start + side - 1) / scale) // tile + 1)
                for start, tile in ((sample["y"], level.tilelength), (sample["x"], level.tilewidth))
            )
            tiles.update(row * level.chunked[1] + column for row in rows for column in columns)
        mask = [level for level in levels if max(level.shape) >= MASK_SIDE][-1]
        return sum(level.databytecounts[tile] for tile in tiles), sum(mask.databytecounts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("slide", type=Path, help="an Aperio SVS")
    parser.add_argument("--store", choices=("s3", "gs"), default="s3")
    arguments, flags = parser.parse_known_args()
    with tifffile.TiffFile(arguments.slide) as tiff:
        mpp = float(tifffile.tifffile.svs_description_metadata(tiff.pages[0].description)["MPP"])

    with object_store(arguments.store) as store, tempfile.TemporaryDirectory() as output:
        url = f"{store.root}/{arguments.slide.name}"
        with open(arguments.slide, "rb") as source, storage.create(url) as target:
            shutil.copyfileobj(source, target)
        store.proxy.log.clear()
        job = [sys.executable, "-m", "pipelines.wsi", f"--input={url}", f"--output={output}", *store.flags, *flags]
        subprocess.run(job, check=True)
        requests, fetched = store.proxy.traffic()
        tissue, mask = least_bytes(arguments.slide, output, mpp)

    ratio = fetched / (tissue + mask)
    print(f"file {arguments.slide.stat().st_size / 1e6:.1f} MB, tissue tiles {tissue / 1e6:.1f}, mask {mask / 1e6:.1f}")
    print(f"requests  {requests} (target: under {MOST_REQUESTS})")
    print(f"bytes     {fetched / 1e6:.1f} MB, {ratio:.2f}x the tiles and the mask (target: at most {MOST_BYTES}x)")
    return 0 if requests < MOST_REQUESTS and ratio <= MOST_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
