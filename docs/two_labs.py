"""Draws the figures of pca.md. From the repository's root: `python -m docs.two_labs`."""

import tempfile
from pathlib import Path

from PIL import Image

from pipelines import pca, wsi
from pipelines.demo_slides import write_cohort


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        slides, table = write_cohort(Path(scratch))
        for stain in ("none", "macenko"):
            dataset, scores = Path(scratch, stain), Path(scratch, f"{stain}-pca")
            tiled = wsi.main([f"--input={slides}", f"--labels_csv={table}", f"--stain={stain}", f"--output={dataset}"])
            if status := tiled or pca.main([f"--input={dataset}", "--color_by=lab", f"--output={scores}"]):
                raise SystemExit(status)
            small = Image.open(scores / "pca.png").convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
            small.save(Path(__file__).parent / "images" / f"pca-stain-{stain}.png", optimize=True)


if __name__ == "__main__":
    main()
