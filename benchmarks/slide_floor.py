"""What a slide job would cost if it were nothing but calls of the codecs."""

import time
from itertools import islice
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg
import tifffile

from imaging_io import open_dataset
from imaging_io.encodings import encode_image
from imaging_io.slides import open_slide

_TIMED = 400  # tiles and samples; the rest are taken to cost the same


def floor_ms(slide: Path, output: Path) -> float:
    """CPU time a sample: decoding each stored tile under the samples once, as small as will serve, and encoding."""
    dataset = open_dataset(output)
    index = dataset.index.select(["slide_id", "x", "y", "mpp", "width"]).to_pylist()
    index = [row for row in index if row["slide_id"] == index[0]["slide_id"]]
    with open_slide([str(slide)]) as opened:
        downsample = index[0]["mpp"] / opened.mpp[0]
    footprint, halvings = index[0]["width"] * downsample, int(np.log2(downsample * 1.02))
    with tifffile.TiffFile(slide) as tiff, slide.open("rb") as stream:
        page = tiff.pages[0]
        side, columns = page.tilewidth, page.chunked[1]
        spans = ([range(at // side, int(at + footprint - 1) // side + 1) for at in (r["y"], r["x"])] for r in index)
        tiles = sorted({row * columns + column for rows, across in spans for row in rows for column in across})
        chosen = tiles[:: max(1, len(tiles) // _TIMED)]
        streams = [(stream.seek(page.dataoffsets[n]), stream.read(page.databytecounts[n]))[1] for n in chosen]
    decode = _decode_jpeg if streams[0].startswith(b"\xff\xd8") else _decode_jpeg2000
    decoding = _least_ms(lambda data: decode(data, side, halvings), streams) * len(tiles) / len(index)
    images = [record["image"] for record in islice(dataset, _TIMED)]
    encoding = dataset.features["image"].encoding
    return decoding + _least_ms(lambda image: encode_image(image, encoding), images)


def _least_ms(action, items) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        for item in items:
            action(item)
        times.append(time.process_time() - started)
    return 1000 * min(times) / len(items)


def _decode_jpeg(data: bytes, side: int, halvings: int) -> None:
    simplejpeg.decode_jpeg(data, min_width=side >> halvings, min_height=side >> halvings)


def _decode_jpeg2000(data: bytes, *_: int) -> None:
    imagecodecs.jpeg2k_decode(data)  # whole, since the stream's lower resolutions are too far from an area reduction
