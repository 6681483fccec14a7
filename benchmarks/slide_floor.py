"""What a slide job would cost if it were nothing but calls of the codecs."""

from itertools import islice
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import simplejpeg
import tifffile

from benchmarks.measure import least_ms
from imaging_io import open_dataset
from imaging_io.encodings import encode_image
from imaging_io.slides import open_slide

_TIMED = 400  # tiles and samples; the rest are taken to cost the same


def floor_ms(slide: Path, output: Path) -> float:
    """CPU time a sample: decoding each stored tile under the samples once, as small as will serve, and encoding.

    A slide with one level must also be decoded whole, at an eighth, to find its tissue.
    """
    dataset = open_dataset(output)
    index = dataset.index.select(["slide_id", "x", "y", "mpp", "width"]).to_pylist()
    index = [row for row in index if row["slide_id"] == index[0]["slide_id"]]
    with open_slide([str(slide)]) as opened:
        downsample = index[0]["mpp"] / opened.mpp[0]
    with tifffile.TiffFile(slide) as tiff, slide.open("rb") as stream:
        levels = [page for page in tiff.pages if page.is_tiled]
        shrunk = {round(levels[0].imagewidth / page.imagewidth): page for page in levels}
        factor = max(factor for factor in shrunk if factor <= downsample * 1.02)
        page, halvings = shrunk[factor], int(np.log2(downsample / factor * 1.02))
        side, columns, footprint = page.tilewidth, page.chunked[1], index[0]["width"] * downsample
        span = side * factor
        spans = ([range(at // span, int(at + footprint - 1) // span + 1) for at in (r["y"], r["x"])] for r in index)
        tiles = sorted({row * columns + column for rows, across in spans for row in rows for column in across})
        chosen = tiles[:: max(1, len(tiles) // _TIMED)]
        everywhere = [] if tiff.series[0].is_pyramidal else range(len(page.dataoffsets))
        streams, for_mask = (
            [(stream.seek(page.dataoffsets[n]), stream.read(page.databytecounts[n]))[1] for n in numbers]
            for numbers in (chosen, everywhere[:: max(1, len(everywhere) // _TIMED)])
        )
    decode = _decode_jpeg if streams[0].startswith(b"\xff\xd8") else _decode_jpeg2000
    decoding = least_ms(lambda data: decode(data, side, halvings), streams) * len(tiles) / len(index)
    if for_mask:
        decoding += least_ms(lambda data: decode(data, side, 3), for_mask) * len(everywhere) / len(index)
    if slide.suffix == ".ndpi":
        decoding = _openslide_ms(slide, index[:_TIMED], round(footprint))
    images = [record["image"] for record in islice(dataset, _TIMED)]
    encoding = dataset.features["image"].encoding
    return decoding + least_ms(lambda image: encode_image(image, encoding), images)


def _openslide_ms(slide: Path, samples: list[dict], footprint: int) -> float:
    with openslide.OpenSlide(slide) as handle:
        return least_ms(lambda row: handle.read_region((row["x"], row["y"]), 0, (footprint,) * 2), samples)


def _decode_jpeg(data: bytes, side: int, halvings: int) -> None:
    simplejpeg.decode_jpeg(data, min_width=side >> halvings, min_height=side >> halvings)


def _decode_jpeg2000(data: bytes, *_: int) -> None:
    imagecodecs.jpeg2k_decode(data)  # whole, since the stream's lower resolutions are too far from an area reduction
