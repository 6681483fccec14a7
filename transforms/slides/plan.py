"""The samples that a slide is to give: a value that is narrowed down, cut into units, and at last decoded."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.slides import Excerpt, Slide
from imaging_io.storage import FileInfo, is_remote
from transforms.core.batch import BATCH_BYTES, Batch
from transforms.slides.scale import Scale

if TYPE_CHECKING:
    from transforms.slides.marks import Marks

# Why a slide has no samples, by the check that dropped its last ones.
_NOTHING_LEFT = {
    "outside_regions": SourceError(
        "no_region", "No tissue lies where --roi asks. Check that the annotations belong to this slide.", "empty"
    ),
    "thinned": SourceError("thinned", "--keep_fraction or --balance kept none of its samples.", "skipped"),
}


@dataclass(frozen=True)
class SlidePlan:
    """Implements `thin.Thinnable`. A slide that stopped before it was measured has no scale and no cells."""

    batch: Batch  # its first outcome is the slide's, and it holds the stain fit
    files: tuple[FileInfo, ...] = ()  # the slide's
    inputs: tuple[FileInfo, ...] = ()  # other files that shaped the plan, such as companions and annotations
    scale: Scale | None = None
    features: Mapping[str, Any] = field(default_factory=dict)  # the same in every record
    cells: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    cell_features: Mapping[str, np.ndarray] = field(default_factory=dict)
    on_black_fill: np.ndarray | None = None  # for each cell, whether its tile reaches an unscanned part stored as black
    classes: tuple[str, ...] | None = None  # of the job's masks or boxes, from the background
    marks: "Marks | None" = None  # gives each sample its mask or boxes
    is_scattered: bool = False  # the samples are centred on objects
    excerpt: Excerpt | None = None  # of a remote slide's header
    parked_shapes: str = ""  # as its source has it

    @property
    def key(self) -> str:
        return self.features.get("slide_id", self.batch.outcomes[0].source)

    @property
    def split(self) -> str:
        return self.batch.split

    def windows(self) -> np.ndarray:
        """Each sample's (x, y, width, height) in level-0 pixels, as floats."""
        return self.scale.grid.level0_boxes(self.cells) if self.scale else np.empty((0, 4))

    def positions(self) -> list[list[int]]:
        """Each sample's top-left corner in level-0 pixels."""
        return np.rint(self.windows()[:, :2]).astype(int).tolist()

    def record_ids(self) -> list[str]:
        ids = [f"{self.key}_x{x}_y{y}" for x, y in self.positions()]
        if self.scale and (grid := self.scale.grid).overlap and grid.samples_per_tile > 1:
            # Overlapping tiles may each hold a sample at the same place.
            return [f"{name}_t{tile}" for name, tile in zip(ids, self.cells // grid.samples_per_tile, strict=True)]
        return ids

    def record_labels(self) -> list[dict[str, Any]]:
        columns = {name: values.tolist() for name, values in self.cell_features.items()}
        return [
            {**self.features, **dict(zip(columns, row, strict=True))} for row in zip(*columns.values(), strict=True)
        ]

    def keep(self, mask: np.ndarray, check: str = "thinned") -> Self:
        """Just these samples (a mask, or positions in `cells`), with the others counted against the check."""
        kept = self.select(mask)
        kept = kept.counted({f"dropped_{check}": len(self.cells) - len(kept.cells)})
        if len(self.cells) and not len(kept.cells) and check in _NOTHING_LEFT:
            return replace(kept, batch=kept.batch.stopped(_NOTHING_LEFT[check]))
        return kept

    def select(self, chosen: np.ndarray) -> Self:
        features = {name: values[chosen] for name, values in self.cell_features.items()}
        on_fill = None if self.on_black_fill is None else self.on_black_fill[chosen]
        return replace(self, cells=self.cells[chosen], cell_features=features, on_black_fill=on_fill)

    def counted(self, counts: Mapping[str, int]) -> Self:
        total = Counter(self.batch.outcomes[0].counts)
        total.update(counts)
        return self.with_outcome(counts=dict(total))

    def with_outcome(self, **changes: Any) -> Self:
        first, *companions = self.batch.outcomes
        return replace(self, batch=replace(self.batch, outcomes=(replace(first, **changes), *companions)))

    def with_facts(self, **facts: str | float) -> Self:
        """With more columns for the slide's row of sources.csv."""
        return self.with_outcome(facts={**self.batch.outcomes[0].facts, **facts})

    def warned(self, warning: str) -> Self:
        earlier = self.batch.outcomes[0].facts.get("warning")
        return self.with_facts(warning=f"{earlier}. {warning}" if earlier else warning)

    def pieces(self) -> Sequence[np.ndarray]:
        """Positions in `cells`, a batch at a time."""
        if not self.scale or not len(self.cells):
            return []
        tile_bytes = 3 * max(math.prod(self.scale.grid.tile_box_size), self.scale.grid.tile_size**2)
        most = max(1, BATCH_BYTES // tile_bytes)
        if self.is_scattered:
            return self.scale.grid.cut_scattered(self.cells, most)
        width, height = self.scale.plane.tile
        if width >= 8 * height:  # strips, or NDPI's ribbons: a cut across one makes both sides decode all of it
            return self.scale.grid.cut(self.cells, most, prefer_bands=True, thinnest_band=1)
        return self.scale.grid.cut(self.cells, most, is_remote(self.files[0].path))


def read_tiles(slide: Slide, scale: Scale, tiles: np.ndarray) -> Iterator[np.ndarray | None]:
    """Each tile at the output's resolution, or None where it is damaged."""
    read = slide.stream(scale.plane, scale.grid.tile_boxes(tiles))
    return (None if pixels is None else scale.grid.to_output(pixels) for pixels in read)
