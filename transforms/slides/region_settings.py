"""The flags for annotations and masks."""

from dataclasses import dataclass
from typing import Literal

from imaging_io.errors import UsageError
from imaging_io.names import caseless
from transforms.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class RegionSettings(Settings):
    annotations: str | None = setting(
        None, help="folder of QuPath GeoJSON, ASAP XML or Aperio XML files, named after the slides", path=True
    )
    roi: Literal["inside", "outside", "label"] = setting(
        "inside", help="keep the samples inside or outside the annotations, or keep all and store each one's region"
    )
    roi_threshold: float = setting(
        0.5,
        help="least share of a sample that must lie inside (or outside) the annotations, or in a class to get its name",
        above=0,
        maximum=1,
    )
    roi_classes: tuple[str, ...] = setting(
        (), help="use only the annotations of these classes (default: all but holes, such as Ignore*, and TMA cores)"
    )
    unannotated: Literal["fail", "skip", "keep"] = setting(
        "fail",
        help="a slide with no annotation file fails, is skipped, or is kept as one on which nothing was drawn",
        scope="remedy",
    )
    annotation_origin: Literal["bounds", "slide"] = setting(
        "bounds", help="GeoJSON counts from the corner of the scanned area, as QuPath does, or of the whole slide"
    )
    masks: str | None = setting(
        None,
        help="folder of tissue masks, named after the slides, to use in place of the tissue filter's mask",
        path=True,
    )

    def check(self) -> None:
        super().check()
        for name in ("roi", "roi_threshold", "roi_classes", "unannotated", "annotation_origin"):
            if not self.annotations and getattr(self, name) != getattr(RegionSettings, name):
                raise UsageError(f"--{name} needs --annotations, the folder of annotation files.")

    def takes(self, region_class: str) -> bool:
        return not self.roi_classes or caseless(region_class) in map(caseless, self.roi_classes)
