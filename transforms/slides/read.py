"""Sorts a listing into slides, and settles their labels and splits before any slide is opened."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import apache_beam as beam

from imaging_io.dataset.manifest import MASK, Feature
from imaging_io.errors import SourceError, UsageError
from imaging_io.listing import as_file, obstacle_error
from imaging_io.slides import SlideFiles, find_slides
from imaging_io.storage import FileInfo, cache_can_hold
from transforms.cohort.append import stored_placements
from transforms.cohort.labels import Labels
from transforms.cohort.reader import CohortReader
from transforms.cohort.slide_names import SlideName
from transforms.cohort.splits import Placement
from transforms.core.batch import Batch, Outcome, Stamp
from transforms.core.packed import PicklesPacked
from transforms.core.run import Run, digest
from transforms.output.append.earlier import Earlier
from transforms.output.records import COMMON_FEATURES
from transforms.slides.content import StoredSlides
from transforms.slides.region_survey import FileNames, read_every_file, shapes_folder, survey_regions
from transforms.slides.settings import SlideSettings
from transforms.slides.settle import settle_slides

SLIDES_PER_PART = 16
_OTHER_FILES_PER_PART = 10_000
_BEYOND_LIMIT = SourceError("limit", "Its slide lies beyond --limit.", "skipped")
_SLIDE_FEATURES = {
    "slide_id": Feature("bytes"),
    "x": Feature("int64"),
    "y": Feature("int64"),
    "level0_size": Feature("int64"),
    "level0_width": Feature("int64"),
    "level0_height": Feature("int64"),
    "mpp": Feature("float"),
    "tissue": Feature("float"),
    "sharpness": Feature("float"),
}
_PRESET_FEATURES = {"slide_num": Feature("int64")}


@dataclass(frozen=True)
class SlideSource(PicklesPacked):
    """A slide with its labels and split. With no files, its batch says why there is nothing to read."""

    batch: Batch
    files: tuple[FileInfo, ...] = ()
    features: Mapping[str, Any] = field(default_factory=dict)  # what all of its records have in common
    table_mpp: float | None = None
    classes: tuple[str, ...] | None = None  # of the job's masks or boxes
    cache_holds_cohort: bool = True  # one machine could keep a download of every slide
    parked_shapes: str = ""  # the folder in which the survey of annotations left what it parsed


class ReadSlide(CohortReader[SlideSettings]):
    """From files (FileInfo or paths) to a SlideSource for each. `labels` is ReadLabels(settings) unless given."""

    def expand(self, files: beam.PCollection) -> beam.PCollection[SlideSource]:
        run = Run.of(files.pipeline, self._settings)
        labels = self._labels_in(files.pipeline)
        names = read_every_file(files.pipeline, run)
        return files | "Settle" >> run.gather(_settle, labels, *names) | beam.Reshuffle()


def _settle(
    run: Run[SlideSettings], files: Sequence[FileInfo | str], labels: Labels, read: Sequence[FileNames] = ()
) -> Iterator[SlideSource]:
    settings, earlier = run.settings, Earlier(run)
    listed = sorted(set(map(as_file, files)))
    slides, others = find_slides([file for file in listed if not file.obstacle])
    others += [(file, obstacle_error(file)) for file in listed if file.obstacle]
    _check_listing(slides, others)
    regions = survey_regions(run, earlier.manifest.features if earlier.manifest else {}, read)
    own_features = {**_SLIDE_FEATURES, **(_PRESET_FEATURES if settings.preset else {}), **regions.features}
    names = [SlideName(slide.slide_id, slide.files[0].path, slide.patient) for slide in slides]
    reserved = [*COMMON_FEATURES, *own_features, *settings.box_features(), *([MASK] if settings.roi == "mask" else [])]
    stored_patients = functools.partial(stored_placements, earlier, settings=settings, listed=names)
    cohort, slide_labels, mpps = settle_slides(names, labels.table(), settings, reserved, stored_patients)
    features = own_features | cohort.features
    earlier.check_features(features)
    link = earlier.link.updated(cohort.link).naming(
        (slide.slide_id, place.group) for slide, place in zip(slides, cohort.placements, strict=True)
    )
    sources = [
        _source(slide, place._replace(group=link.groups[place.group]), values, mpp, features)
        for slide, place, values, mpp in zip(slides, cohort.placements, slide_labels, mpps, strict=True)
    ]
    pending, news, stored = [], [], StoredSlides(earlier)
    for slide, source in zip(slides, sources, strict=True):
        if (done := stored.account_for(slide.files, source.batch.outcomes)) is None:
            pending.append((slide, source))
        news += done or []
    taken = [source for _, source in pending[: settings.limit]]
    others += [(file, _BEYOND_LIMIT) for slide, _ in pending[len(taken) :] for file in slide.files]
    run.note("cohort", cohort.facts)
    if regions.notes:
        run.note("regions", {"notes": regions.notes})
    run.note_link(link)
    companions = [file for file, error in others if error.reason == "companion"]
    is_held = cache_can_hold([*(file for source in taken for file in source.files), *companions])
    parked = shapes_folder(run)
    for number, source in enumerate(taken):
        batch = replace(source.batch, part=number // SLIDES_PER_PART, order=(number,))
        yield replace(source, batch=batch, classes=regions.classes, cache_holds_cohort=is_held, parked_shapes=parked)
    news += [Outcome(file.path).stopped(error) for file, error in others]
    first_part = -(-len(taken) // SLIDES_PER_PART)
    for part, start in enumerate(range(0, len(news), _OTHER_FILES_PER_PART), first_part):
        yield SlideSource(Batch(tuple(news[start : start + _OTHER_FILES_PER_PART]), part))


def _check_listing(slides: Sequence[SlideFiles], others: Sequence[tuple[FileInfo, SourceError]]) -> None:
    if not slides and all(error.status == "skipped" for _, error in others):
        example = f" For example, {others[0][0].path}: {others[0][1]}" if others else ""
        raise UsageError(f"--input holds no slide.{example}")
    paths: dict[str, str] = {}
    for slide in slides:
        if (first := paths.setdefault(slide.slide_id, slide.files[0].path)) != slide.files[0].path:
            raise UsageError(
                f"{first} and {slide.files[0].path} both have the slide id {slide.slide_id!r}. "
                "Rename one, or leave it out with --exclude."
            )


def _source(
    slide: SlideFiles, place: Placement, labels: Mapping[str, Any], mpp: float | None, features: Mapping[str, Feature]
) -> SlideSource:
    path = slide.files[0].path
    slide_id = slide.slide_id.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
    facts = {"slide_id": slide_id, "split": place.split}
    outcome = Outcome(path, stamp=Stamp(slide_id, labels=digest(labels, mpp)), facts=facts)
    companion = SourceError("companion", f"It is part of the slide {path}.", "skipped")
    outcomes = (outcome, *(Outcome(file.path).stopped(companion) for file in slide.files[1:]))
    batch = Batch(outcomes, split=place.split, group=place.group, features=features)
    if place.unlabelled_error:
        return SlideSource(batch.stopped(place.unlabelled_error))
    common = {"slide_id": slide_id, **labels}
    if "slide_num" in features and (number := re.search(r"(?<!\d)[0-9]{1,18}$", slide_id)):
        common.setdefault("slide_num", int(number[0]))
    return SlideSource(batch, tuple(slide.files), common, mpp)
