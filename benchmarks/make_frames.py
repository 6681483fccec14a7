"""Writes a slide again as overlapping camera frames, in Ventana's BIF or 3DHISTECH's MRXS.

    python -m benchmarks.make_frames SOURCE.svs OUT.bif

Both formats store the frames side by side, overlaps and all, and halve that picture for each smaller level.
"""

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile

from imaging_io.slides import Slide, open_slide
from tests.slide_files import CODECS, ventana_stitching

LEVELS = 7
DIVISIONS = 4  # an MRXS frame is stored as this many images each way


def frames(slide: Slide, frame: tuple[int, int], advance: tuple[float, float], jitter: int) -> tuple[np.ndarray, ...]:
    """Each frame's (x, y) in the slide, by row and column; and the picture of all the frames side by side."""
    columns, rows = (np.subtract(slide.size, frame) // advance).astype(int)
    corners = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=2) * advance
    corners = np.rint(corners).astype(int) + np.random.default_rng(0).integers(0, jitter + 1, corners.shape)
    picture = np.empty((rows, frame[1], columns * frame[0], 3), np.uint8)
    for band, row in zip(picture, corners, strict=True):
        band[:] = np.hstack(list(slide.stream(slide.planes[0], np.array([[*corner, *frame] for corner in row]))))
    return corners, picture.reshape(-1, *picture.shape[2:])


def pyramid(picture: np.ndarray) -> Iterator[np.ndarray]:
    for _ in range(LEVELS):
        yield picture
        picture = cv2.resize(picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def jpegs(picture: np.ndarray, width: int, height: int) -> Iterator[bytes]:
    for y in range(0, picture.shape[0], height):
        for x in range(0, picture.shape[1], width):
            tile = picture[y : y + height, x : x + width]
            padding = (0, height - tile.shape[0]), (0, width - tile.shape[1]), (0, 0)
            yield bytes(imagecodecs.jpeg8_encode(np.pad(tile, padding, mode="edge"), level=80, subsampling="420"))


def write_bif(slide: Slide, path: Path) -> None:
    """The frames and overlaps of an iScan HT."""
    frame, overlap = (1024, 1360), (113.37, 101.62)
    corners, picture = frames(slide, frame, (frame[0] - overlap[0], frame[1] - overlap[1]), jitter=0)
    rows, columns = corners.shape[:2]
    stitching = ventana_stitching(frame, [(0, 0, columns, rows, 0, 0)], "RIGHT", lambda _: overlap)
    scan = f'<iScan Magnification="40" ScanRes="{slide.mpp[0]}"/>'.encode()
    with tifffile.TiffWriter(partial := path.with_suffix(".partial"), bigtiff=True) as tiff:
        tiff.write(picture[::64, ::64], description="Label Image", metadata=None, extratags=[(700, 1, len(scan), scan)])
        for number, level in enumerate(pyramid(picture)):
            tiff.write(
                jpegs(level, *frame),
                shape=level.shape,
                dtype="uint8",
                tile=frame[::-1],
                description=f"level={number} mag={40 / 2**number} quality=80",
                metadata=None,
                extratags=[] if number else [(700, 1, len(stitching), stitching)],
                **CODECS["ycbcr"],
            )
    partial.rename(path)


def write_mrxs(slide: Slide, path: Path) -> None:
    (width, height), overlap, slide_id = (340, 256), 120, "0" * 32
    frame = width * DIVISIONS, height * DIVISIONS
    corners, picture = frames(slide, frame, (frame[0] - overlap, frame[1] - overlap), jitter=9)
    down, across = np.multiply(corners.shape[:2], DIVISIONS)
    data = bytearray(b"".join(struct.pack("<B2i", 1, *corner) for corner in corners.reshape(-1, 2)))
    pages = [[1, 0, 0, 0, 0, len(data), 0]]  # of the index: the frames' positions, and then each level's images
    for number, level in enumerate(pyramid(picture)):
        places = np.arange(down * across).reshape(down, across)[:: 2**number, :: 2**number].ravel()
        pages.append([len(places), 0])
        for place, image in zip(places, jpegs(level, width, height), strict=True):
            pages[-1] += [place, len(data), len(image), 0]
            data += image
    root = 5 + len(slide_id) + 8  # after the version, the id and the two root pointers
    starts = root + 4 * np.cumsum([len(pages), *(2 + len(page) for page in pages[:-1])])
    index = [root + 4, root, *starts]
    index += [value for start, page in zip(starts, pages, strict=True) for value in (0, start + 8, *page)]
    sections = "".join(f"HIER_0_VAL_{n}=ZoomLevel_{n}\nHIER_0_VAL_{n}_SECTION=LEVEL_{n}\n" for n in range(LEVELS))
    levels = "".join(
        f"[LEVEL_{n}]\nOVERLAP_X={overlap / 2**n}\nOVERLAP_Y={overlap / 2**n}\nIMAGE_CONCAT_FACTOR={min(n, 1)}\n"
        f"MICROMETER_PER_PIXEL_X={slide.mpp[0] * 2**n}\nMICROMETER_PER_PIXEL_Y={slide.mpp[0] * 2**n}\n"
        f"IMAGE_FORMAT=JPEG\nIMAGE_FILL_COLOR_BGR=16777215\nDIGITIZER_WIDTH={width}\nDIGITIZER_HEIGHT={height}\n"
        for n in range(LEVELS)
    )
    (folder := path.with_suffix("")).mkdir(exist_ok=True)
    (folder / "Data0000.dat").write_bytes(data)
    (folder / "Index.dat").write_bytes(b"01.02" + slide_id.encode() + np.array(index, "<i4").tobytes())
    (folder / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_ID={slide_id}\nIMAGENUMBER_X={across}\nIMAGENUMBER_Y={down}\nOBJECTIVE_MAGNIFICATION=40\n"
        f"CameraImageDivisionsPerSide={DIVISIONS}\n[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=1\nINDEXFILE=Index.dat\nNONHIER_0_NAME=VIMSLIDE_POSITION_BUFFER\n"
        f"NONHIER_0_COUNT=1\nNONHIER_0_VAL_0=default\nHIER_0_NAME=Slide zoom level\nHIER_0_COUNT={LEVELS}\n"
        f"{sections}{levels}"
    )
    path.write_bytes(next(jpegs(level, width, height)))


def main(source: str, target: str) -> None:
    with open_slide([source]) as slide:
        (write_mrxs if target.endswith(".mrxs") else write_bif)(slide, Path(target))


if __name__ == "__main__":
    main(*sys.argv[1:])
