"""Finds and reads one slide's annotations, and counts what the job has no use for."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import shapely

from imaging_io.annotations.classes import BACKGROUND
from imaging_io.annotations.label_image import LABEL_EXTENSIONS, LabelImage
from imaging_io.annotations.outlines import ANNOTATION_EXTENSIONS, Drawing
from imaging_io.annotations.sidecars import find_sidecar
from imaging_io.annotations.tally import LEFT_OUT, unannotated_error
from imaging_io.dataset.manifest import BOX_CLASSES, BOXES
from imaging_io.errors import SourceError
from imaging_io.slides import Slide
from imaging_io.storage import FileInfo
from transforms.cohort.boxes import corners_of, declared_box_classes
from transforms.kernels.raster import Rings
from transforms.slides.marks import AreaMarks, BoxMarks, ImageMarks
from transforms.slides.parked_shapes import parked_shapes
from transforms.slides.plan import SlidePlan
from transforms.slides.region_settings import RegionSettings

_OTHER_CLASSES = "shapes_of_other_classes"


def with_left_out(plan: SlidePlan, counts: Mapping[str, int]) -> SlidePlan:
    return plan.counted({LEFT_OUT + kind: count for kind, count in counts.items() if count})


def with_areas(
    plan: SlidePlan, slide: Slide, settings: RegionSettings
) -> tuple[SlidePlan, dict[str, shapely.Geometry]]:
    """The plan that knows of the annotation file, and the area of each class."""
    file = _find(plan, settings)
    if file is None:
        return plan, {}
    drawing = _drawing(file, plan, slide, settings)
    drawn, parts = drawing.areas(), defaultdict(list)
    _check_on_slide(list(drawn.values()), file, slide)
    regions = {name: settings.region_of(name) for name in drawn}
    for name, area in drawn.items():
        parts[regions[name]].append(area)
    unused = drawing.unused_in_areas()
    outlines = (shape for shape in drawing.shapes if shape.kind == "outlines" and not shape.negative)
    unused[_OTHER_CLASSES] = sum(regions.get(shape.name, "") is None for shape in outlines)
    areas = {name: some[0] if len(some) == 1 else shapely.union_all(some) for name, some in parts.items() if name}
    return with_left_out(replace(plan, inputs=(*plan.inputs, file)), unused), areas


def with_marks(plan: SlidePlan, slide: Slide, settings: RegionSettings) -> SlidePlan:
    """For --roi=mask and --roi=boxes."""
    if settings.box_columns:
        return _with_table_boxes(plan, slide, settings)
    file = _find(plan, settings)
    if settings.roi == "boxes":
        return _with_boxes(plan, slide, settings, file)
    if file and file.path.lower().endswith(LABEL_EXTENSIONS):
        return replace(plan, inputs=(*plan.inputs, file), marks=_image_marks(plan, slide, settings, file))
    plan, named = with_areas(plan, slide, settings)
    areas = {_value(plan, name): area for name, area in named.items()}
    hidden = {value: _hidden_parts(areas, value) for value in sorted(areas)}
    if plan.classes and (first := next(filter(hidden.get, hidden), None)):
        plan = plan.warned(f"A later class hides some {plan.classes[first]}: put it last in --roi_classes")
    plan = with_left_out(plan, {"areas_under_a_later_class": sum(hidden.values())})
    return replace(plan, marks=AreaMarks(plan.classes, settings.roi_threshold, Rings.of(areas)))


def _hidden_parts(areas: Mapping[int, shapely.Geometry], value: int) -> int:
    parts, later = shapely.get_parts(areas[value]), np.array([a for v, a in areas.items() if v > value], object)
    shapely.prepare(later)
    return int(shapely.covers(later[:, None], parts).any(axis=0).sum())


def _with_boxes(plan: SlidePlan, slide: Slide, settings: RegionSettings, file: FileInfo | None) -> SlidePlan:
    boxes, names, unused = _drawing(file, plan, slide, settings).objects if file else (np.empty((0, 4)), [], Counter())
    if file:
        _check_on_slide(_some_centres(boxes), file, slide)
    value_of = {name: _value(plan, found) if (found := settings.region_of(name)) else 0 for name in set(names)}
    values = np.array([value_of[name] for name in names], np.uint8)
    marks = BoxMarks(plan.classes, settings.roi_threshold, boxes[values > 0], values[values > 0])
    plan = with_left_out(plan, {**unused, _OTHER_CLASSES: len(values) - len(marks.values)})
    return replace(plan, inputs=(*plan.inputs, *filter(None, [file])), marks=marks)


def _with_table_boxes(plan: SlidePlan, slide: Slide, settings: RegionSettings) -> SlidePlan:
    """They came among the slide's labels."""
    boxes, classes = corners_of(plan.features), (BACKGROUND, *declared_box_classes(plan.batch.features))
    if _lies_off(_some_centres(boxes), slide):
        raise SourceError("bad_boxes", "All of its boxes lie off the slide. Check that they count level-0 pixels.")
    value_of = {name: value for value, name in enumerate(classes)}
    values = np.array([value_of[name] for name in plan.features[BOX_CLASSES]], np.int32)
    features = {name: value for name, value in plan.features.items() if name not in (BOXES, BOX_CLASSES)}
    marks = BoxMarks(classes, settings.roi_threshold, boxes, values)
    return replace(plan, features=features, classes=classes, marks=marks)


def _some_centres(boxes: np.ndarray) -> list[shapely.Geometry]:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return [shapely.multipoints(centres[:: len(centres) // 10_000 + 1])] if len(boxes) else []


def _image_marks(plan: SlidePlan, slide: Slide, settings: RegionSettings, file: FileInfo) -> ImageMarks:
    if plan.classes and not settings.roi_classes:
        raise SourceError(
            "bad_annotations",
            f"{file.path} has numbers for classes, while other files of its folder have names. Say which is which, as "
            "in --roi_classes='tumour=Tumor|2'.",
        )
    size = width, height = LabelImage(file).size
    places = [slide.bounds, (0, 0, *slide.size)][:: 1 if settings.annotation_origin == "bounds" else -1]
    # Each side of a smaller image may have been rounded by a pixel.
    fitting = [place for place in places if abs(width * place[3] - height * place[2]) <= place[2] + place[3]]
    if not fitting:
        raise SourceError(
            "bad_annotations",
            f"{file.path} is {width} x {height} pixels, which is not the shape of the slide ({slide.size[0]} x "
            f"{slide.size[1]}). A label image must cover the whole of level 0, or of the scanned bounds.",
        )
    covers = next((place for place in fitting if tuple(place[2:]) == tuple(size)), fitting[0])
    names = (settings.region_of(str(value)) for value in range(1, 256))
    values = [_value(plan, name) if name else 0 for name in names] if plan.classes else range(1, 256)
    return ImageMarks(plan.classes, settings.roi_threshold, file, covers, (0, *values))


def _value(plan: SlidePlan, name: str) -> int:
    if name not in (classes := plan.classes or ())[1:]:
        raise SourceError("changed", f"Its annotations gained the class {name} while the job ran. Run it again.")
    return classes.index(name, 1)


def _find(plan: SlidePlan, settings: RegionSettings) -> FileInfo | None:
    assert settings.annotations
    kinds = [ANNOTATION_EXTENSIONS, *([LABEL_EXTENSIONS] if settings.roi == "mask" else [])]
    file = find_sidecar(settings.annotations, plan.key, *kinds, other_than=[file.path for file in plan.files])
    other = f"{plan.key}_mask.tiff" if settings.roi == "mask" else f"{plan.key}.xml"
    cause = f"There is no {plan.key}.geojson or {other} in {settings.annotations}."
    if file is None and (error := unannotated_error(settings.unannotated, cause, "Add it", "slides")):
        raise error
    return file


def _drawing(file: FileInfo, plan: SlidePlan, slide: Slide, settings: RegionSettings) -> Drawing:
    origin = slide.bounds[:2] if settings.annotation_origin == "bounds" else (0, 0)
    return Drawing(file, origin, settings.named_classes(), parked_shapes(file, plan.parked_shapes))


def _lies_off(drawn: list[shapely.Geometry], slide: Slide) -> bool:
    x, y, width, height = slide.bounds
    return bool(drawn) and not shapely.intersects(drawn, shapely.box(x, y, x + width, y + height)).any()


def _check_on_slide(drawn: list[shapely.Geometry], file: FileInfo, slide: Slide) -> None:
    if _lies_off(drawn, slide):
        raise SourceError(
            "bad_annotations",
            f"All that {file.path} marks lies off the slide. Check that it belongs to this slide, that it counts "
            "level-0 pixels, and --annotation_origin.",
        )
