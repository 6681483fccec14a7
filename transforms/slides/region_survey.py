"""Looks through the folder of annotations before any slide is planned: for its classes, and for mistakes."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from imaging_io.annotations.classes import RegionClasses
from imaging_io.annotations.sidecars import list_sidecars
from imaging_io.annotations.tally import found_note, quoted_names
from imaging_io.dataset.manifest import MASK, NO_REGION, REGION, REGION_OVERLAP, Feature
from imaging_io.errors import SourceError, UsageError
from imaging_io.storage import FileInfo
from transforms.cohort.boxes import declare_marks
from transforms.core.like import model_manifest
from transforms.core.settings import suggestion
from transforms.slides.region_settings import MARKING
from transforms.slides.settings import SlideSettings

# The search for a misspelt class gives up after this many files, to stay cheap.
_FILES_SEARCHED = 300


class RegionSurvey(NamedTuple):
    features: Mapping[str, Feature] = {}  # what the annotations add to each record, arrays aside
    classes: tuple[str, ...] | None = None  # of a mask's values or of boxes, from the background
    notes: tuple[str, ...] = ()


def survey_regions(settings: SlideSettings, stored: Mapping[str, Feature]) -> RegionSurvey:
    """Raises UsageError for an empty folder, or a class that no file has. `stored` is of a dataset to append to."""
    if settings.masks:
        from imaging_io.annotations.masks import MASK_EXTENSIONS

        list_sidecars(settings.masks, MASK_EXTENSIONS)
    if not settings.annotations:
        return RegionSurvey()
    from imaging_io.annotations.label_image import LABEL_EXTENSIONS
    from imaging_io.annotations.outlines import ANNOTATION_EXTENSIONS

    extensions = ANNOTATION_EXTENSIONS + (LABEL_EXTENSIONS if settings.roi == "mask" else ())
    listed = list_sidecars(settings.annotations, extensions)
    files = [file for file in listed if file.path.lower().endswith(ANNOTATION_EXTENSIONS)]
    has_images = len(files) < len(listed)
    drawn, counts = _drawn_classes(settings, files, has_images)
    notes = (found_note(counts, settings.region_classes(), "shapes"),) if settings.plan_only and files else ()
    if settings.roi in ("inside", "outside"):
        return RegionSurvey(notes=notes)
    classes = None
    if settings.roi == "label":
        regions = sorted({NO_REGION, *filter(None, map(settings.region_of, drawn))})
    elif drawn or settings.roi_classes or not has_images:
        classes = _numbered(settings, drawn, stored)
        regions = list(dict.fromkeys([NO_REGION, *classes[1:]]))
    else:  # label images, whose values stay as they are
        return RegionSurvey({REGION: Feature("bytes", label=True), REGION_OVERLAP: Feature("float")})
    box_classes = classes[1:] if classes and settings.roi == "boxes" else None
    return RegionSurvey(declare_marks(regions, box_classes, settings.keep_rules()), classes, notes)


def _drawn_classes(settings: SlideSettings, files: list[FileInfo], has_images: bool) -> tuple[set[str], Counter[str]]:
    """The names that the job can use, and the shapes of every name. Reads no more files than it must."""
    from imaging_io.annotations.outlines import Drawing

    needs_all = settings.plan_only or settings.roi == "label" or (settings.roi in MARKING and not settings.roi_classes)
    drawn, counts = set[str](), Counter[str]()
    values = {str(value) for value in range(1, 256)} if has_images else set()  # the names in a label image
    for number, file in enumerate(files):
        if not needs_all and (number == _FILES_SEARCHED or not _absent(settings.roi_classes, drawn | values)):
            return drawn, counts
        with suppress(SourceError):  # its slide will fail, and say why
            drawing = Drawing(file, named=settings.named_classes())
            counts.update(shape.name for shape in drawing.shapes if not shape.negative)
            drawn.update(drawing.objects[1] if settings.roi == "boxes" else drawing.area_classes())
    if missing := _absent(settings.roi_classes, drawn | values):
        known = quoted_names(drawn) or "none"
        if has_images and not files:
            known = "the values 1 to 255, which are named as in tumour=2"
        raise UsageError(
            f"--roi_classes names {missing[0]}, but the files in {settings.annotations} have only these classes: "
            f"{known}.{suggestion(missing[0], drawn)}"
        )
    return drawn, counts


def _absent(items: Collection[str], drawn: Collection[str]) -> list[str]:
    """The items of --roi_classes that match nothing."""
    return [item for item in items if not any(map(RegionClasses.parse([item]).class_of, drawn))]


def _numbered(settings: SlideSettings, drawn: set[str], stored: Mapping[str, Feature]) -> tuple[str, ...]:
    """The classes in their order. A mask keeps the values of the dataset that it joins, or that --like names."""
    model = stored or (model_manifest(settings.like).features if settings.like else {})
    earlier = list(map(str, model[MASK].classes or ()))[1:] if MASK in model else []
    if stored and earlier and not settings.roi_classes and (new := sorted(drawn.difference(earlier))):
        raise UsageError(
            f"The masks in {settings.output} have the classes {', '.join(earlier)}, but {settings.annotations} now "
            f"has {new[0]} too. Take that class out of the files, or build the dataset anew with --mode=overwrite."
        )
    return settings.region_classes().of_mask(drawn, earlier)
