"""Cuts slides into samples of tissue."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from imaging_io import storage
from transforms.cohort.thin import Thin
from transforms.core.batch import Batch, Unit
from transforms.core.chain import Reading
from transforms.core.dispatch import DecodeUnits, DispatchUnits
from transforms.core.run import Run
from transforms.core.step import Step
from transforms.embed.transform import Embed
from transforms.slides.content import for_later_unit, stamped
from transforms.slides.decode import decode_samples
from transforms.slides.overlap import Planners
from transforms.slides.plan import SlidePlan
from transforms.slides.planner import plan_slide
from transforms.slides.read import SlideSource
from transforms.slides.remote import at_worker, cut_for_dispatch, plan_or_postpone, remote_reads, with_excerpt
from transforms.slides.settings import SlideSettings
from transforms.slides.stain import StainNormalize, check_stain_target

_READING = Reading("TileAndFilter", "RGB", (StainNormalize, Embed), remote_reads)


class TileAndFilter(beam.PTransform):
    """Plans each slide, spreads its units over the workers, and decodes just the tissue into a Batch for each."""

    def __init__(self, settings: SlideSettings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, slides: beam.PCollection[SlideSource]) -> beam.PCollection[Batch]:
        settings, run = self._settings, Run.of(slides.pipeline, self._settings)
        check_stain_target(settings)
        cut = functools.partial(_cut_units, target_image=storage.stat(settings.stain_target))
        on_one_machine = isinstance(slides.pipeline.runner, FnApiRunner)
        plan = functools.partial(plan_or_postpone, run, make_plan=_plan, on_one_machine=on_one_machine)
        return (
            slides
            # The size of a slide says nothing of the memory that its annotations take.
            | "Plan" >> Step(run.folder, Planners(plan, may_overlap=not settings.is_annotated()))
            | Thin(settings)
            | "Cut" >> run.step(cut_for_dispatch, cut)
            | DispatchUnits(settings)
            | "Unfold" >> run.step(at_worker, _plan, cut, yields=Unit)
            | DecodeUnits(settings, functools.partial(_decode, run), _READING)
        )


def _plan(run: Run[SlideSettings], source: SlideSource) -> SlidePlan:
    if not any(StainNormalize.__name__ in branch.steps for branch in run.branches()):
        run = replace(run, settings=replace(run.settings, stain="none"))

    def make_plan() -> SlidePlan:
        return next(plan_slide(run, source))

    return with_excerpt(stamped(source.files, make_plan), run.settings) if source.files else make_plan()


def _decode(run: Run[SlideSettings], batch: Batch, plan: SlidePlan) -> Batch:
    decoded = batch.deferred(lambda: decode_samples(replace(plan, batch=batch), run.settings))
    # Each of several writers would otherwise decode for itself.
    return replace(decoded, samples=tuple(decoded.samples)) if len(run.branches()) > 1 else decoded


def _cut_units(run: Run[SlideSettings], plan: SlidePlan, target_image: storage.FileInfo | None) -> Iterator[Unit]:
    pieces = plan.pieces()
    if not pieces:
        yield Unit(replace(plan.batch, normalizer=None))
    whole = plan.with_outcome(units=len(pieces))
    sample_bytes = run.settings.sample_size**2 * (1 if run.settings.grayscale else 3)
    for number, positions in enumerate(pieces):
        piece = whole.select(positions)
        piece = with_excerpt(piece, run.settings) if piece.excerpt else piece
        batch = piece.batch
        if number:  # the first unit alone reports what planning counted, and the companion files
            own = batch.outcomes[0]
            batch = replace(batch, outcomes=(replace(own, counts={}, facts={}, stamp=for_later_unit(own.stamp)),))
        identity = (plan.files, plan.inputs, target_image, plan.features, plan.split, batch.group)
        name = run.unit_name(*identity, plan.classes, [vars(one) for one in batch.outcomes], piece.cells.tolist())
        if piece.marks:
            from transforms.slides.parked import parked

            path = run.launch_path("marks", f"{name}.npz")
            marks = None if run.settings.plan_only else parked(piece.marks.within(piece.windows()), path)
            piece = replace(piece, marks=marks)
        batch = replace(batch, unit=name, order=(*batch.order, number))
        yield Unit(batch, replace(piece, batch=batch), len(positions), len(positions) * sample_bytes)
