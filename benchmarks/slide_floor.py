"""What a slide job would cost if it were nothing but calls of the codecs."""

from itertools import islice
from pathlib import Path

import numpy as np
import openslide
import simplejpeg
import tifffile

from benchmarks.measure import least_ms
from imaging_io import open_dataset
from imaging_io.compiled.jpeg.decoding import decode_baseline
from imaging_io.dataset.encodings import encode_image
from imaging_io.slides import open_slide
from imaging_io.slides.jpeg2000 import jpeg2000_decoder
from transforms.kernels.tissue import overview_downsample

_TIMED = 400  # tiles and samples; the rest are taken to cost the same


def floor_ms(slide: Path, output: Path) -> float:
    """CPU time a sample: decoding the stored tiles of the tissue mask and under the samples, and encoding.

    Each tile is decoded once, from the smallest level and at the smallest scale that will serve.
    """
    dataset = open_dataset(output)
    index = dataset.index.select(["slide_id", "x", "y", "mpp", "width"]).to_pylist()
    index = [row for row in index if row["slide_id"] == index[0]["slide_id"]]
    with open_slide([str(slide)]) as opened:
        downsample = index[0]["mpp"] / opened.mpp[0]
        footprint = index[0]["width"] * downsample
        for_mask = opened.overview(overview_downsample(opened.size, opened.mpp[0], footprint)).downsample[0]
    if slide.suffix == ".ndpi":
        decoding = _openslide_ms(slide, index[:_TIMED], round(footprint))
    else:
        boxes = [(row["x"], row["y"], footprint, footprint) for row in index]
        whole = [(0, 0, *opened.size)]
        decoding = (_decoding_ms(slide, downsample, boxes) + _decoding_ms(slide, for_mask, whole)) / len(index)
    images = [record["image"] for record in islice(dataset, _TIMED)]
    encoding = dataset.features["image"].encoding
    return decoding + least_ms(lambda image: encode_image(image, encoding), images)


def _decoding_ms(slide: Path, downsample: float, boxes: list[tuple]) -> float:
    """For all the tiles under these boxes of level 0."""
    with tifffile.TiffFile(slide) as tiff, slide.open("rb") as stream:
        levels = {round(tiff.pages[0].imagewidth / page.imagewidth): page for page in tiff.pages if page.is_tiled}
        factor = max(factor for factor in levels if factor <= downsample * 1.02)
        page, halvings = levels[factor], min(3, int(np.log2(downsample / factor * 1.02)))
        span, columns = page.tilewidth * factor, page.chunked[1]
        tiles = {
            row * columns + column
            for x, y, width, height in boxes
            for row in range(y // span, int(y + height - 1) // span + 1)
            for column in range(x // span, int(x + width - 1) // span + 1)
        }
        chosen = sorted(tiles)[:: max(1, len(tiles) // _TIMED)]
        streams = [(stream.seek(page.dataoffsets[n]), stream.read(page.databytecounts[n]))[1] for n in chosen]
    decode = _decode_jpeg if streams[0].startswith(b"\xff\xd8") else _decode_jpeg2000
    return least_ms(lambda data: decode(data, page.tilewidth, halvings), streams) * len(tiles)


def _openslide_ms(slide: Path, samples: list[dict], footprint: int) -> float:
    with openslide.OpenSlide(slide) as handle:
        return least_ms(lambda row: handle.read_region((row["x"], row["y"]), 0, (footprint,) * 2), samples)


def _decode_jpeg(data: bytes, side: int, halvings: int) -> None:
    if decode_baseline(data, 1 << halvings) is None:
        simplejpeg.decode_jpeg(data, min_width=side >> halvings, min_height=side >> halvings)


def _decode_jpeg2000(data: bytes, side: int, halvings: int) -> None:
    jpeg2000_decoder((side, side), ycbcr=False)(data, 1 << halvings, True)
