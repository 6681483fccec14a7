"""Draws small slides that look like H&E, for the demo, the tests and the docs' figures."""

import csv
from pathlib import Path

import cv2
import numpy as np
import tifffile

# Optical density (natural log) of haematoxylin and eosin in red, green and blue, and the colour of glass.
LABS = {
    "north": ([[0.62, 0.73, 0.29], [0.09, 0.86, 0.42]], (244, 243, 245)),
    "south": ([[0.95, 0.86, 0.30], [0.30, 0.74, 0.30]], (238, 238, 242)),
}
_TILE = 256


def draw_tissue(width: int, height: int, seed: int = 0, lab: str = "north", tumour: float = 0.3) -> np.ndarray:
    """An RGB section on glass at 0.5 microns a pixel: stroma, glands, and crowded nuclei on the share `tumour`."""
    rng = np.random.default_rng(seed)
    section = _section(rng, width, height)
    field = _noise(rng, width, height, 420, 420)
    crowded = field > np.quantile(field[::16, ::16], 1 - tumour)
    fibres = np.where(
        _noise(rng, width, height, 300, 300) > 0, _noise(rng, width, height, 46, 5), _noise(rng, width, height, 7, 38)
    )
    eosin = np.where(crowded, 0.62, 0.8 + 0.24 * fibres) + 0.1 * _noise(rng, width, height, 14, 14)
    eosin, nuclei = eosin.clip(0.05).astype(np.float32), np.zeros((height, width), np.float32)
    for x, y in rng.integers(0, (width, height), (width * height // 420, 2)).tolist():
        if crowded[y, x] or rng.random() < 0.12:
            axes = (rng.integers(6, 10), rng.integers(5, 8)) if crowded[y, x] else (rng.integers(6, 12), 3)
            cv2.ellipse(nuclei, (x, y), axes, rng.uniform(0, 180), 0, 360, rng.uniform(0.9, 1.7), -1)
    for x, y in rng.integers(0, (width, height), (width * height // 110_000, 2)).tolist():
        if not crowded[y, x]:
            _draw_gland(rng, nuclei, eosin, x, y)
    grain = _noise(rng, width, height, 2, 2)
    haematoxylin = nuclei * (1 + 0.16 * grain) + 0.1 * crowded + 0.1 * eosin
    amounts = np.dstack([haematoxylin, eosin * (1 - 0.45 * nuclei) * (1 + 0.05 * grain)]) * section[..., None]
    stains, glass = LABS[lab]
    density = cv2.transform(cv2.GaussianBlur(amounts.astype(np.float32), (0, 0), 0.9), -np.transpose(stains))
    return cv2.convertScaleAbs(cv2.exp(density) * np.array(glass, np.float32))


def write_svs(path: Path, image: np.ndarray, mpp: float = 0.5) -> None:
    """Saves an image as an Aperio slide of two JPEG levels."""
    height, width, _ = image.shape
    header = f"Aperio Image Library v12\r\n{width}x{height} ({_TILE}x{_TILE})|AppMag = {10 / mpp:.0f}|MPP = {mpp}"
    tiled = {"tile": (_TILE, _TILE), "compression": "jpeg", "compressionargs": {"level": 85}}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(image, description=header, metadata=None, **tiled)
        tiff.write(image[::16, ::16], description=header, metadata=None)
        small = cv2.resize(image, (width // 4, height // 4), interpolation=cv2.INTER_AREA)
        tiff.write(small, description=header, metadata=None, **tiled)


def write_cohort(folder: Path, patients: int = 8) -> tuple[Path, Path]:
    """A slide for each patient, from two labs. Returns the slides' folder and the label table."""
    slides, table = folder / "slides", folder / "slides.csv"
    slides.mkdir(parents=True, exist_ok=True)
    rows = [["slide", "patient", "diagnosis", "lab"]]
    for number in range(patients):
        name, lab, is_tumour = f"case-{number + 1:02}", list(LABS)[number // 2 % 2], number % 2
        write_svs(slides / f"{name}.svs", draw_tissue(3072, 2304, number, lab, 0.55 if is_tumour else 0.02))
        rows.append([name, f"P{number + 1:03}", "tumour" if is_tumour else "benign", lab])
    with table.open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return slides, table


def _noise(rng: np.random.Generator, width: int, height: int, across: int, down: int) -> np.ndarray:
    """Smooth noise with features of about that size."""
    coarse = rng.standard_normal((height // down + 2, width // across + 2), np.float32)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def _section(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    x, y = np.linspace(-1, 1, width, dtype=np.float32), np.linspace(-1, 1, height, dtype=np.float32)[:, None]
    ragged = 0.13 * _noise(rng, width, height, 520, 520) + 0.012 * _noise(rng, width, height, 50, 50)
    return np.hypot(x, y) + ragged < 0.74


def _draw_gland(rng: np.random.Generator, nuclei: np.ndarray, eosin: np.ndarray, x: int, y: int) -> None:
    axes, tilt = rng.integers(38, 80, 2), int(rng.integers(180))
    cv2.ellipse(nuclei, (x, y), (axes + 8).tolist(), tilt, 0, 360, 0.22, -1)
    cv2.ellipse(eosin, (x, y), (axes + 8).tolist(), tilt, 0, 360, 0.5, -1)
    for stain in (nuclei, eosin):
        cv2.ellipse(stain, (x, y), (axes - 24).tolist(), tilt, 0, 360, 0.01, -1)
    for at in cv2.ellipse2Poly((x, y), axes.tolist(), tilt, 0, 360, int(1500 / axes.sum())).tolist():
        outward = np.degrees(np.arctan2(at[1] - y, at[0] - x))
        cv2.ellipse(nuclei, at, (9, 5), outward, 0, 360, rng.uniform(1.1, 1.6), -1)
