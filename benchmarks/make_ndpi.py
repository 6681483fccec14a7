"""Writes a slide again as Hamamatsu's NDPI, with the same levels and JPEG quality as make_slide.py gives.

python -m benchmarks.make_ndpi SOURCE.svs OUT.ndpi
"""

import sys
from collections.abc import Iterator

import numpy as np

from imaging_io.slides import Plane, Slide, open_slide
from tests.ndpi_files import NdpiWriter, encode_ribbons

RIBBON = 4096  # pixels wide at level 0. The wider they are, the more is decoded in vain beside the tissue.
BAND = 240


def ribbons(slide: Slide, plane: Plane, size: tuple[int, int], width: int) -> Iterator[bytes]:
    for top in range(0, size[1], BAND):
        boxes = np.array([[left, top, width, min(BAND, size[1] - top)] for left in range(0, size[0], width)])
        columns = [encode_ribbons(pixels, width, quality=60)[1] for pixels in slide.stream(plane, boxes)]
        yield from (ribbon for row in zip(*columns, strict=True) for ribbon in row)


def main(source: str, target: str) -> None:
    with open_slide([source]) as slide, open(target, "wb") as stream:
        writer = NdpiWriter(stream, slide.mpp[0], slide.objective_power)
        full = -(-slide.size[0] // RIBBON) * RIBBON, -(-slide.size[1] // 128) * 128
        for plane in (plane for plane in slide.planes if plane.reduction == 1):
            factor = round(plane.downsample[0])
            size, width = (full[0] // factor, full[1] // factor), RIBBON // factor
            header, _ = encode_ribbons(np.zeros((8, width, 3), np.uint8), width, quality=60)
            writer.level(size, factor, header, ribbons(slide, plane, size, width))


if __name__ == "__main__":
    main(*sys.argv[1:])
