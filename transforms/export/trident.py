"""The layout of TRIDENT, with a table of splits as Patho-Bench has them."""

from collections.abc import Iterator, Sequence

import numpy as np

from transforms.export.bag_layout import BagLayout
from transforms.export.bag_source import ExportedSlide
from transforms.export.containers import hdf5_file
from transforms.export.layout import ToolTables
from transforms.export.tables import csv_file, rounds

_MPP_AT_1X = 10


class Trident(BagLayout):
    def paths(self, slide: ExportedSlide) -> list[str]:
        grid = "{target_magnification:g}x_{patch_size}px_{overlap}px_overlap".format(**self._grid())
        return [f"{grid}/features_{self.source.encoder}/{slide.id}.h5"]

    def contents(self, slide: ExportedSlide, vectors: np.ndarray, corners: np.ndarray) -> Iterator[bytes]:
        grid = self._grid()
        # Not the objective's power: this agrees with the ratio of the two sizes, as TRIDENT's own does.
        power = grid["target_magnification"] * slide.level0_size / grid["patch_size"]
        on_coords = {
            **grid,
            "name": slide.id,
            "patch_size_level0": slide.level0_size,
            "level0_magnification": _tidy(power),
            "level0_width": slide.level0_width,
            "level0_height": slide.level0_height,
        }
        on_features = {"name": slide.id, "encoder": self.source.encoder}
        yield hdf5_file(
            {"features": vectors, "coords": corners},
            {"/": self.provenance, "coords": on_coords, "features": on_features},
        )

    def tables(self, slides: Sequence[ExportedSlide]) -> ToolTables:
        roles = rounds(slides)
        columns = ["case_id", "slide_id", "split", *(f"fold_{number}" for number in range(len(roles)))]
        rows = (
            [slide.patient, slide.id, slide.split, *own, *slide.labels.values()]
            for slide, *own in zip(slides, *roles, strict=True)
        )
        return ToolTables({"slides.csv": csv_file(columns, self.source.labels, rows)})

    def _grid(self) -> dict[str, float]:
        setting = self.source.setting
        return {
            "patch_size": setting("sample_size"),
            "overlap": setting("overlap") or 0,
            "target_magnification": _tidy(setting("magnification") or _MPP_AT_1X / setting("mpp")),
        }


def _tidy(power: float) -> float:
    power = round(float(power), 2)
    return int(power) if power.is_integer() else power
