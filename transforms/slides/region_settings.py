"""The flags for annotations and masks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from imaging_io.errors import UsageError
from transforms.cohort.settings import LabelSettings
from transforms.core.annotation_settings import AnnotationSettings
from transforms.core.settings import setting

MARKING = ("mask", "boxes")  # the kinds of --roi that store what was drawn
_ANY_SHARE = 1e-8  # less than one pixel of the largest sample


@dataclass(frozen=True, kw_only=True)
class RegionSettings(AnnotationSettings, LabelSettings):
    need_annotations: ClassVar[tuple[str, ...]] = (
        *AnnotationSettings.need_annotations,
        "roi",
        "roi_threshold",
        "annotation_origin",
    )

    annotations: str | None = setting(
        None,
        help="folder of QuPath GeoJSON, ASAP XML, Aperio XML or label images, named after the slides",
        path=True,
    )
    roi: Literal["inside", "outside", "label", "mask", "boxes"] = setting(
        "inside",
        help="keep the samples inside or outside the annotations, or keep all and store each one's region, its mask "
        "or its points and boxes",
    )
    roi_threshold: float = setting(
        0.5,
        help="least share of a sample that must lie inside (or outside) the annotations, or in a class to get its "
        "name; with a mask or boxes, any share is enough unless this is given",
        above=0,
        maximum=1,
    )
    sample_at: Literal["grid", "objects"] = setting(
        "grid", help="lay samples on a grid, or centre one on each point or box, with --roi=boxes"
    )
    annotation_origin: Literal["bounds", "slide"] = setting(
        "bounds", help="GeoJSON counts from the corner of the scanned area, as QuPath does, or of the whole slide"
    )
    masks: str | None = setting(
        None,
        help="folder of tissue masks, named after the slides, to use in place of the tissue filter's mask",
        path=True,
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        has_boxes = given.get("sample_at") == "objects" or given.get("box_columns")
        values = super().implied(given) | ({"roi": "boxes"} if has_boxes else {})
        return values | ({"roi_threshold": _ANY_SHARE} if {**values, **given}.get("roi") in MARKING else {})

    def check(self) -> None:
        if self.box_columns and (self.annotations or self.roi != "boxes"):
            raise UsageError("--box_columns takes a slide's boxes from the table. Leave out --annotations and --roi.")
        if self.sample_at == "objects" and not (self.is_annotated() and self.roi == "boxes"):
            raise UsageError(
                "--sample_at=objects needs --annotations with points or boxes, and --roi=boxes; or --box_columns."
            )
        super().check()

    def is_annotated(self) -> bool:
        return bool(self.annotations or self.box_columns)

    def annotation_flags(self) -> tuple[str, ...]:
        for_boxes = ("roi", "roi_threshold") if self.box_columns else ()
        return tuple(name for name in self.need_annotations if name not in for_boxes)

    def named_classes(self) -> list[str]:
        """The patterns of --roi_classes as plain names. A glob that merely matches a hole does not make it a region."""
        return [name.strip() for item in self.roi_classes for name in (item.partition("=")[2] or item).split("|")]

    def region_of(self, drawn: str) -> str | None:
        """The class of what was drawn under this name, if it is used. `region` has always had the file's spelling."""
        found = self.region_classes().class_of(drawn)
        is_renamed = self.roi in MARKING or any(
            item.split("=")[0].strip() == found for item in self.roi_classes if "=" in item
        )
        return found if found is None or is_renamed else drawn
