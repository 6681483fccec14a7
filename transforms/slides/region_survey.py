"""Looks through the folder of annotations before any slide is planned: for its classes, and for mistakes."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import apache_beam as beam

from imaging_io.annotations.classes import RegionClasses
from imaging_io.annotations.sidecars import list_sidecars, sidecars_of
from imaging_io.annotations.tally import found_note, quoted_names
from imaging_io.dataset.manifest import MASK, NO_REGION, REGION, REGION_OVERLAP, Feature
from imaging_io.errors import SourceError, UsageError
from imaging_io.storage import FileInfo
from transforms.cohort.boxes import declare_marks
from transforms.core.like import model_manifest
from transforms.core.run import Run
from transforms.core.settings import suggestion
from transforms.output.append.earlier import Earlier
from transforms.slides.region_settings import MARKING
from transforms.slides.settings import SlideSettings

# The search for a misspelt class gives up after this many files, to stay cheap.
_FILES_SEARCHED = 300


class RegionSurvey(NamedTuple):
    features: Mapping[str, Feature] = {}  # what the annotations add to each record, arrays aside
    classes: tuple[str, ...] | None = None  # of a mask's values or of boxes, from the background
    notes: tuple[str, ...] = ()


class FileNames(NamedTuple):
    """What one annotation file has."""

    path: str
    usable: frozenset[str] = frozenset()  # the names that the job can use
    shapes: Mapping[str, int] = {}  # of every name


def read_every_file(pipeline: beam.Pipeline, run: Run[SlideSettings]) -> list[beam.pvalue.AsList]:
    """A side input of each file's names, found by all workers; or none, where a few files will do."""
    if not _needs_every_file(run.settings):
        return []
    return [
        beam.pvalue.AsList(
            pipeline
            | "Annotations" >> beam.Impulse()
            | "ListAnnotations" >> run.step(lambda run, _: _listed(run).files)
            | "SpreadAnnotations" >> beam.Reshuffle()
            | "ReadNames" >> run.step(_names_in)
        )
    ]


def shapes_folder(run: Run[SlideSettings]) -> str:
    """Where large files' shapes wait for their slides' plans. None do in a job that may plan only a few slides."""
    settings = run.settings
    is_whole = not (settings.limit or settings.plan_only or (run.appending and settings.roi_classes))
    return run.launch_path("shapes") if settings.annotations and is_whole else ""


def survey_regions(run: Run[SlideSettings], stored: Mapping[str, Feature], read: Sequence[FileNames]) -> RegionSurvey:
    """Raises UsageError for an empty folder, or a class that no file has.

    `stored` is of a dataset to append to, and `read` comes from `read_every_file`.
    """
    settings = run.settings
    if settings.masks:
        from imaging_io.annotations.masks import MASK_EXTENSIONS

        list_sidecars(settings.masks, MASK_EXTENSIONS)
    if not settings.annotations:
        return RegionSurvey()
    files, has_images, known = _listed(run)
    drawn, counts = _drawn_classes(run, files, has_images, {one.path: one for one in read})
    drawn |= known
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


def _needs_every_file(settings: SlideSettings) -> bool:
    stores_all = settings.roi == "label" or (settings.roi in MARKING and not settings.roi_classes)
    return bool(settings.annotations) and (settings.plan_only or stores_all)


class _Listed(NamedTuple):
    files: list[FileInfo]  # of shapes
    has_images: bool
    known: frozenset[str] = frozenset()  # the names in other files, which an append need not read again


def _listed(run: Run[SlideSettings]) -> _Listed:
    from imaging_io.annotations.label_image import LABEL_EXTENSIONS
    from imaging_io.annotations.outlines import ANNOTATION_EXTENSIONS

    settings, folder, earlier = run.settings, run.settings.annotations or "", Earlier(run)
    extensions = ANNOTATION_EXTENSIONS + (LABEL_EXTENSIONS if settings.roi == "mask" else ())
    listed = list_sidecars(folder, extensions)
    files = [file for file in listed if file.path.lower().endswith(ANNOTATION_EXTENSIONS)]
    region = earlier.manifest and earlier.manifest.features.get(REGION)
    if not (region and region.classes) or settings.roi_classes or settings.plan_only:
        return _Listed(files, len(files) < len(listed))
    done = sidecars_of(folder, (one.stamp.id for one in earlier.settled.values() if one.in_dataset), extensions)
    known = frozenset(map(str, region.classes)) - {NO_REGION}
    return _Listed([file for file in files if file.path not in done], len(files) < len(listed), known)


def _names_in(run: Run[SlideSettings], file: FileInfo) -> Iterator[FileNames]:
    from imaging_io.annotations.outlines import Drawing
    from transforms.slides.parked_shapes import park_shapes

    found = FileNames(file.path)
    with suppress(SourceError):  # its slide will fail, and say why
        drawing = Drawing(file, named=run.settings.named_classes())
        park_shapes(drawing.shapes, file, shapes_folder(run))
        found = found._replace(shapes=Counter(shape.name for shape in drawing.shapes if not shape.negative))
        usable = drawing.objects[1] if run.settings.roi == "boxes" else drawing.area_classes()
        found = found._replace(usable=frozenset(usable))
    yield found


def _drawn_classes(
    run: Run[SlideSettings], files: list[FileInfo], has_images: bool, read: Mapping[str, FileNames]
) -> tuple[set[str], Counter[str]]:
    """The names that the job can use, and the shapes of every name. Reads no more files than it must."""
    settings, drawn, counts = run.settings, set[str](), Counter[str]()
    needs_all = _needs_every_file(settings)
    values = {str(value) for value in range(1, 256)} if has_images else set()  # the names in a label image
    for number, file in enumerate(files):
        if not needs_all and (number == _FILES_SEARCHED or not _absent(settings.roi_classes, drawn | values)):
            return drawn, counts
        found = read.get(file.path) or next(_names_in(run, file))
        drawn.update(found.usable)
        counts.update(found.shapes)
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
