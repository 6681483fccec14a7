"""Draws stains.png from synthetic tissue. From the project's root: python -m docs.images.stains"""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from pipelines.demo_slides import LABS, draw_tissue
from transforms.kernels.normalizer import fit_normalizer

SIDE, GAP = 176, 4


def slides() -> dict[str, tuple[np.ndarray, tuple[int, int, int]]]:
    """Each picture, with the colour of its glass."""
    north, south = (draw_tissue(1024, 1024, seed=3, lab=lab, tumour=0.4) for lab in ("north", "south"))
    glass, yellowed = LABS["north"][1], (236, 228, 205)
    eosin = glass * np.exp(-0.6 * np.array(LABS["north"][0][1])) + np.random.default_rng(0).normal(0, 2, north.shape)
    return {
        "one lab": (north, glass),
        "another lab": (south, LABS["south"][1]),
        "faded, yellowed": ((yellowed * (north / glass) ** 0.55).astype(np.uint8), yellowed),
        "eosin only": (eosin.clip(0, 255).astype(np.uint8), glass),
    }


def panel(image: np.ndarray, caption: str) -> np.ndarray:
    shown = cv2.resize(image[60:412, 380:732], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    framed = np.pad(shown, ((20, GAP), (GAP, GAP), (0, 0)), constant_values=255)
    return cv2.putText(framed, caption, (GAP, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)


def main() -> None:
    columns = [
        np.vstack([panel(image, name), panel(fit_normalizer([image], glass).apply(image), "normalised")])
        for name, (image, glass) in slides().items()
    ]
    Image.fromarray(np.hstack(columns)).save(Path(__file__).with_suffix(".png"), optimize=True)


if __name__ == "__main__":
    main()
