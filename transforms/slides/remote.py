"""What keeps the bytes of a slide in an object store from being fetched again for each of its units.

A slide that is read by ranges has its units carry their part of the header. One that must be downloaded is not
planned with the others: the worker that downloads it plans it, and decodes all of its units.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.guard import working_on
from imaging_io.slides import downloaded, must_download, open_slide
from imaging_io.storage import is_remote
from transforms.cohort.thin import keep_fraction
from transforms.core.batch import Unit
from transforms.core.run import Run
from transforms.slides.plan import SlidePlan
from transforms.slides.settings import SlideSettings

if TYPE_CHECKING:
    from transforms.slides.read import SlideSource


@dataclass(frozen=True, kw_only=True)
class Postponed(SlidePlan):
    """Stands for a slide's plan until the slide reaches the worker that will decode it."""

    source: "SlideSource"


def with_excerpt(plan: SlidePlan, settings: SlideSettings) -> SlidePlan:
    """The plan, with the part of a remote slide's header that its samples need, and no more."""
    if not (plan.scale and len(plan.cells) and is_remote(plan.files[0].path)):
        return plan
    grid = plan.scale.grid
    boxes = grid.tile_boxes(np.unique(plan.cells // grid.samples_per_tile))
    # Decoding will meet any error too, and report it.
    with suppress(SourceError), open_slide(plan.files, settings.icc, plan.excerpt) as slide:
        return replace(plan, excerpt=slide.excerpt(plan.scale.plane, boxes))
    return plan


def postponed(source: "SlideSource", settings: SlideSettings, on_one_machine: bool) -> Postponed | None:
    """None for a slide to plan now: one that needs no download, or whose download will still be at hand."""
    needs_every_plan = settings.plan_only or settings.balance
    if not source.files or needs_every_plan or (on_one_machine and source.cache_holds_cohort):
        return None
    with suppress(SourceError), working_on(source.files[0].path):  # planning reports the error
        if must_download(source.files):
            return Postponed(source.batch, source=source)
    return None


def plan_postponed(
    run: Run[SlideSettings],
    unit: Unit,
    make_plan: Callable[[Run[SlideSettings], "SlideSource"], SlidePlan],
    cut: Callable[[Run[SlideSettings], SlidePlan], Iterable[Unit]],
) -> Iterator[Unit]:
    """The units of a postponed slide; any other unit as it is."""
    if not isinstance(unit.work, Postponed):
        yield unit
        return
    source, settings = unit.work.source, run.settings
    # The fused steps decode each unit while this waits at `yield`, so the download is not evicted before the last.
    with ExitStack() as held:
        with suppress(SourceError):  # planning reports it
            held.enter_context(downloaded(source.files[0].path))
        plan = make_plan(run, source)
        yield from cut(run, keep_fraction(plan, rules, settings.seed) if (rules := settings.keep_rules()) else plan)
