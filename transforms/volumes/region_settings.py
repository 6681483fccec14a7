"""The flags for the annotations of slices and volumes, whatever their reader."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from imaging_io.dataset.manifest import REGION, REGION_OVERLAP
from imaging_io.errors import UsageError
from imaging_io.names import loose
from transforms.cohort.settings import LabelSettings, SplitSettings
from transforms.core.annotation_settings import AnnotationSettings
from transforms.core.settings import setting


@dataclass(frozen=True, kw_only=True)
class ScanRegionSettings(AnnotationSettings, SplitSettings, LabelSettings):
    need_annotations: ClassVar[tuple[str, ...]] = ("roi", *AnnotationSettings.need_annotations)

    roi: Literal["mask", "inside", "outside", "label"] = setting(
        "mask",
        help="mask stores each record's mask and region; inside does so for only the records that hold a region; "
        "outside keeps those that hold none; label stores the region alone",
    )

    def check(self) -> None:
        super().check()
        if self.box_columns and getattr(self, "unit", "") == "volume":
            raise UsageError("--box_columns gives boxes on slices. Use --unit=slice, or give a volume --annotations.")

    def may_have_regions(self) -> bool:
        return bool(self.annotations)

    def has_masks(self) -> bool:
        return self.may_have_regions() and self.roi in ("mask", "inside")

    def region_features(self) -> tuple[str, ...]:
        """The names of the features that annotations and boxes give each record."""
        return self.box_features() or ((REGION, REGION_OVERLAP) if self.annotations else ())

    def chooses_by_region(self) -> bool:
        """Whether planning must know each record's region."""
        columns = [self.balance or "", *(rule.column for rule in self.keep_rules())]
        return self.may_have_regions() and (self.roi in ("inside", "outside") or REGION in map(loose, columns))
