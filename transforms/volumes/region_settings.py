"""The flags for the annotations of slices and volumes, whatever their reader."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from imaging_io.names import loose
from transforms.cohort.settings import REGION, REGION_OVERLAP, SplitSettings
from transforms.core.annotation_settings import AnnotationSettings
from transforms.core.settings import setting


@dataclass(frozen=True, kw_only=True)
class ScanRegionSettings(AnnotationSettings, SplitSettings):
    need_annotations: ClassVar[tuple[str, ...]] = ("roi", *AnnotationSettings.need_annotations)

    roi: Literal["mask", "inside", "outside", "label"] = setting(
        "mask",
        help="mask stores each record's mask and region; inside does so for only the records that hold a region; "
        "outside keeps those that hold none; label stores the region alone",
    )

    def has_masks(self) -> bool:
        return bool(self.annotations) and self.roi in ("mask", "inside")

    def region_features(self) -> tuple[str, ...]:
        """The names of the features that annotations give each record."""
        return (REGION, REGION_OVERLAP) if self.annotations else ()

    def chooses_by_region(self) -> bool:
        """Whether planning must know each record's region."""
        columns = [self.balance or "", *(rule.column for rule in self.keep_rules())]
        return bool(self.annotations) and (self.roi in ("inside", "outside") or REGION in map(loose, columns))
