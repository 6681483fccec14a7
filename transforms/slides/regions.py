"""Chooses a slide's samples by the user's annotations or masks. Needs no Beam, and loads Shapely only on use."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from imaging_io.errors import SourceError, UsageError
from imaging_io.manifest import Feature
from imaging_io.sidecars import find_sidecar, list_sidecars
from imaging_io.storage import FileInfo
from transforms.label_settings import SplitSettings
from transforms.settings import Settings, setting, suggestion

if TYPE_CHECKING:
    import numpy as np

REGION, REGION_OVERLAP = "region", "region_overlap"
NO_REGION = "none"
# How far a mask's aspect may be from its slide's, beyond rounding.
_ASPECT_TOLERANCE = 0.02
# The search for a misspelt class gives up after this many files, to stay cheap.
_FILES_SEARCHED = 300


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
    roi_classes: tuple[str, ...] = setting((), help="use only the annotations of these classes (default: all)")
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


class RegionChoice(NamedTuple):
    keep: "np.ndarray"
    features: dict[str, list[Any]]  # a value for every box, kept or not
    files: list[FileInfo]  # what the choice rests on, for the units' names


def region_features(settings: RegionSettings) -> dict[str, Feature]:
    """What `select_regions` adds to each record."""
    if not (settings.annotations and settings.roi == "label"):
        return {}
    from imaging_io.annotations import ANNOTATION_EXTENSIONS
    from imaging_io.label_columns import MAX_CLASSES

    wanted, classes = {name.casefold() for name in settings.roi_classes}, {NO_REGION}
    for file in list_sidecars(settings.annotations, ANNOTATION_EXTENSIONS):
        classes.update(name for name in _classes_in(file) if not wanted or name.casefold() in wanted)
    for rule in settings.keep_rules() if isinstance(settings, SplitSettings) else ():
        if rule.column.casefold() == REGION and rule.value.casefold() not in map(str.casefold, classes):
            known = ", ".join(sorted(classes)[:20])
            raise UsageError(f"--keep_fraction names the class {rule.value}, but those of {REGION} are {known}.")
    listed = tuple(sorted(classes)) if len(classes) <= MAX_CLASSES else None
    return {REGION: Feature("bytes", classes=listed, label=True), REGION_OVERLAP: Feature("float")}


def _classes_in(file: FileInfo) -> list[str]:
    from imaging_io.annotations import read_annotations

    with suppress(SourceError):  # its slide will fail, and say why
        return list(read_annotations(file))
    return []


def check_regions(settings: RegionSettings) -> None:
    """Raises UsageError for a folder without files, or a class that no file has."""
    if settings.masks:
        from imaging_io.masks import MASK_EXTENSIONS

        list_sidecars(settings.masks, MASK_EXTENSIONS)
    if not settings.annotations:
        return
    from imaging_io.annotations import ANNOTATION_EXTENSIONS

    files = list_sidecars(settings.annotations, ANNOTATION_EXTENSIONS)
    missing, known = {name.casefold(): name for name in settings.roi_classes}, set[str]()
    for file in files[:_FILES_SEARCHED]:
        if not missing:
            return
        for name in _classes_in(file):
            known.add(name)
            missing.pop(name.casefold(), None)
    if missing and len(files) <= _FILES_SEARCHED:
        name = next(iter(missing.values()))
        raise UsageError(
            f"--roi_classes names {name}, but the files in {settings.annotations} have only these classes: "
            f"{', '.join(sorted(known)[:20]) or 'none'}.{suggestion(name, known)}"
        )


def select_regions(
    settings: RegionSettings, slide_id: str, bounds: tuple[int, int, int, int], boxes: "np.ndarray"
) -> RegionChoice:
    """Judges samples, given as (x, y, width, height) in level-0 pixels, by the slide's annotations."""
    import numpy as np

    everything = np.ones(len(boxes), bool)
    if not settings.annotations:
        return RegionChoice(everything, {}, [])
    from transforms.kernels.overlap import covered_shares

    areas, files = _annotated_areas(settings, settings.annotations, slide_id, bounds)
    enough = settings.roi_threshold * (1 - 1e-9)
    if settings.roi != "label":
        share = covered_shares(list(areas.values()), boxes)
        return RegionChoice((share if settings.roi == "inside" else 1 - share) >= enough, {}, files)
    # Smallest first, so that a class drawn within another wins the tie.
    names = sorted(areas, key=lambda name: areas[name].area)
    best, overlap = np.zeros(len(boxes), int), np.zeros(len(boxes))
    for number, name in enumerate(names):
        share = covered_shares([areas[name]], boxes)
        better = share > overlap + 1e-9
        best[better], overlap[better] = number, share[better]
    regions = np.array([*names, NO_REGION], object)[np.where(overlap >= enough, best, -1)]
    return RegionChoice(everything, {REGION: regions.tolist(), REGION_OVERLAP: overlap.tolist()}, files)


def _annotated_areas(
    settings: RegionSettings, folder: str, slide_id: str, bounds: tuple[int, int, int, int]
) -> tuple[dict[str, Any], list[FileInfo]]:
    import shapely

    from imaging_io.annotations import ANNOTATION_EXTENSIONS, read_annotations

    file = find_sidecar(folder, slide_id, ANNOTATION_EXTENSIONS)
    if file is None:
        if settings.unannotated == "keep":
            return {}, []
        raise SourceError(
            "no_annotations",
            f"There is no {slide_id}.geojson or {slide_id}.xml in {folder}. Add it, or pass --unannotated=skip to "
            "leave such slides out, or --unannotated=keep if nothing was drawn on them.",
            "skipped" if settings.unannotated == "skip" else "failed",
        )
    x, y, width, height = bounds
    areas = read_annotations(file, (x, y) if settings.annotation_origin == "bounds" else (0, 0))
    if areas and not shapely.intersects(list(areas.values()), shapely.box(x, y, x + width, y + height)).any():
        raise SourceError(
            "bad_annotations",
            f"All that {file.path} marks lies off the slide. Check that it belongs to this slide, that it counts "
            "level-0 pixels, and --annotation_origin.",
        )
    wanted = {name.casefold() for name in settings.roi_classes}
    return {name: area for name, area in areas.items() if not wanted or name.casefold() in wanted}, [file]


def user_mask(settings: RegionSettings, slide_id: str, size: tuple[int, int]) -> "tuple[np.ndarray, FileInfo] | None":
    """The user's tissue mask, which covers all of level 0 at a scale of its own. None without --masks."""
    if not settings.masks:
        return None
    from imaging_io.masks import MASK_EXTENSIONS, read_mask

    file = find_sidecar(settings.masks, slide_id, MASK_EXTENSIONS)
    if file is None:
        raise SourceError("no_mask", f"There is no {slide_id}.png in {settings.masks}. Add it, or --exclude the slide.")
    mask = read_mask(file)
    (height, width), (slide_width, slide_height) = mask.shape, size
    if abs(width * slide_height - height * slide_width) > _ASPECT_TOLERANCE * width * slide_height + sum(size):
        raise SourceError(
            "bad_mask",
            f"{file.path} is {width} x {height} pixels, which is not the shape of the slide ({slide_width} x "
            f"{slide_height}). A mask must cover the whole of level 0.",
        )
    return mask, file
