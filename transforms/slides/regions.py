"""Chooses a slide's samples by the user's annotations or masks. Needs no Beam, and loads Shapely only on use."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from imaging_io.annotations.sidecars import find_sidecar, list_sidecars
from imaging_io.dataset.manifest import Feature
from imaging_io.errors import SourceError, UsageError
from imaging_io.names import caseless, loose
from imaging_io.storage import FileInfo
from imaging_io.tables.columns import MAX_CLASSES
from transforms.cohort.settings import REGION, REGION_OVERLAP, SplitSettings
from transforms.core.settings import suggestion
from transforms.slides.region_settings import RegionSettings

NO_REGION = "none"
# How far a mask's aspect may be from its slide's, beyond rounding.
_ASPECT_TOLERANCE = 0.02
# The search for a misspelt class gives up after this many files, to stay cheap.
_FILES_SEARCHED = 300


class RegionChoice(NamedTuple):
    keep: np.ndarray
    features: dict[str, list[Any]]  # a value for every box, kept or not
    files: list[FileInfo]  # the annotation files read; a unit is made again if they change


def survey_regions(settings: RegionSettings) -> dict[str, Feature]:
    """What `select_regions` adds to each record. Raises UsageError for an empty folder, or a class that no file has."""
    if settings.masks:
        from imaging_io.annotations.masks import MASK_EXTENSIONS

        list_sidecars(settings.masks, MASK_EXTENSIONS)
    if not settings.annotations:
        return {}
    drawn = _drawn_classes(settings, settings.annotations)
    if settings.roi != "label":
        return {}
    classes = sorted({NO_REGION, *filter(settings.takes, drawn)})
    for rule in settings.keep_rules() if isinstance(settings, SplitSettings) else ():
        if loose(rule.column) == REGION and _absent([rule.value], classes):
            known = ", ".join(classes[:20])
            raise UsageError(f"--keep_fraction names the class {rule.value}, but those of {REGION} are {known}.")
    listed = tuple(classes) if len(classes) <= MAX_CLASSES else None
    return {REGION: Feature("bytes", classes=listed, label=True), REGION_OVERLAP: Feature("float")}


def _drawn_classes(settings: RegionSettings, folder: str) -> set[str]:
    """All of them with --roi=label; otherwise just enough to check --roi_classes."""
    from imaging_io.annotations.outlines import ANNOTATION_EXTENSIONS, read_classes

    drawn = set[str]()
    for number, file in enumerate(list_sidecars(folder, ANNOTATION_EXTENSIONS)):
        if settings.roi != "label" and (number == _FILES_SEARCHED or not _absent(settings.roi_classes, drawn)):
            return drawn
        with suppress(SourceError):  # its slide will fail, and say why
            drawn |= read_classes(file, settings.roi_classes)
    if missing := _absent(settings.roi_classes, drawn):
        raise UsageError(
            f"--roi_classes names {missing[0]}, but the files in {folder} have only these classes: "
            f"{', '.join(sorted(drawn)[:20]) or 'none'}.{suggestion(missing[0], drawn)}"
        )
    return drawn


def _absent(names: Collection[str], classes: Collection[str]) -> list[str]:
    return [name for name in names if caseless(name) not in map(caseless, classes)]


def select_regions(
    settings: RegionSettings, slide_id: str, bounds: tuple[int, int, int, int], boxes: np.ndarray
) -> RegionChoice:
    """Judges samples, given as (x, y, width, height) in level-0 pixels, by the slide's annotations."""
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

    from imaging_io.annotations.outlines import ANNOTATION_EXTENSIONS, read_annotations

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
    origin = (x, y) if settings.annotation_origin == "bounds" else (0, 0)
    areas = read_annotations(file, origin, settings.roi_classes)
    if areas and not shapely.intersects(list(areas.values()), shapely.box(x, y, x + width, y + height)).any():
        raise SourceError(
            "bad_annotations",
            f"All that {file.path} marks lies off the slide. Check that it belongs to this slide, that it counts "
            "level-0 pixels, and --annotation_origin.",
        )
    return {name: area for name, area in areas.items() if settings.takes(name)}, [file]


def user_mask(settings: RegionSettings, slide_id: str, size: tuple[int, int]) -> tuple[np.ndarray, FileInfo] | None:
    """The user's tissue mask, which covers all of level 0 at a scale of its own. None without --masks."""
    if not settings.masks:
        return None
    from imaging_io.annotations.masks import MASK_EXTENSIONS, read_mask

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
