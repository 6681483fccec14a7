"""The flags for annotations that slides and scans share."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from imaging_io.annotations.classes import RegionClasses
from imaging_io.errors import UsageError
from transforms.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class AnnotationSettings(Settings):
    need_annotations: ClassVar[tuple[str, ...]] = ("roi_classes", "unannotated")

    annotations: str | None = setting(None, help="folder of annotation files", path=True)
    roi_classes: tuple[str, ...] = setting(
        (),
        help="the regions to use, as NAME or NAME=GLOB|GLOB; a mask's values count from 1 in this order, and a later "
        "class wins (default: every name found, sorted)",
    )
    unannotated: Literal["fail", "skip", "keep"] = setting(
        "fail",
        help="a source with no annotation file fails, is skipped, or is kept as one on which nothing was drawn",
        scope="remedy",
    )

    def check(self) -> None:
        super().check()
        self.region_classes()
        for name in self.annotation_flags():
            if not self.annotations and getattr(self, name) != self.declared()[name].default:
                raise UsageError(f"--{name} needs --annotations, the folder of annotation files.")

    def annotation_flags(self) -> tuple[str, ...]:
        """Those that do nothing in this job without --annotations."""
        return self.need_annotations

    def region_classes(self) -> RegionClasses:
        return RegionClasses.parse(self.roi_classes)
