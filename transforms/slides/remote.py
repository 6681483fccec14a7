"""What keeps the bytes of a slide in an object store from being fetched again for each of its units.

A slide that is read by ranges has its units carry their part of the header. One that must be downloaded is not
planned with the others: the worker that downloads it plans it, and decodes all of its units. Where --balance needs
its plan first, its units still go to one worker, so it is downloaded twice at most.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

import numpy as np

from imaging_io.errors import SourceError
from imaging_io.guard import working_on
from imaging_io.slides import downloaded, must_download, open_slide
from imaging_io.storage import FileInfo, Piece, is_remote, pieces_for
from transforms.cohort.thin import keep_fraction
from transforms.core.batch import Unit
from transforms.core.receipts import is_written
from transforms.core.run import Run
from transforms.core.split_names import TRAIN
from transforms.slides.plan import SlidePlan
from transforms.slides.settings import SlideSettings

if TYPE_CHECKING:
    from transforms.slides.read import SlideSource

MakePlan = Callable[[Run[SlideSettings], "SlideSource"], SlidePlan]
Cut = Callable[[Run[SlideSettings], SlidePlan], Iterable[Unit]]


@dataclass(frozen=True, kw_only=True)
class Postponed(SlidePlan):
    """Stands for a slide's plan until the slide reaches the worker that will decode it."""

    source: "SlideSource"


@dataclass(frozen=True)
class _KeptTogether(SlidePlan):
    """The plan of a slide that each worker with one of its units would have to download."""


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


def remote_reads(plan: SlidePlan) -> Iterator[Piece]:
    """What decoding a unit will ask for, where its excerpt tells."""
    if plan.excerpt and plan.scale:
        level = plan.scale.plane.level
        table = plan.excerpt.tiles[level].spread(plan.excerpt.levels[level])
        for number, path in enumerate(table.paths):
            own = table.ranges if table.file_numbers is None else table.ranges[table.file_numbers == number]
            yield from pieces_for(path, own[own[..., 1] > 0].tolist())


def plan_or_postpone(
    run: Run[SlideSettings], source: "SlideSource", make_plan: MakePlan, on_one_machine: bool
) -> SlidePlan:
    if run.settings.plan_only or not needs_own_download(source, on_one_machine):
        return make_plan(run, source)
    if run.settings.balance and source.batch.split == TRAIN:  # the quotas need every plan of that split
        with _downloaded(source.files):
            plan = make_plan(run, source)
        return _KeptTogether(**{field.name: getattr(plan, field.name) for field in fields(plan)})
    return Postponed(source.batch, source=source)


def needs_own_download(source: "SlideSource", on_one_machine: bool) -> bool:
    """Whether the slide must be downloaded, and that copy will not be at hand for other workers later."""
    if source.files and not (on_one_machine and source.cache_holds_cohort):
        with suppress(SourceError), working_on(source.files[0].path):  # planning reports the error
            return must_download(source.files)
    return False


def cut_for_dispatch(run: Run[SlideSettings], plan: SlidePlan, cut: Cut) -> Iterator[Unit]:
    """A plan's units; or, of a slide that one worker is to decode, one unit that `at_worker` unfolds."""
    if isinstance(plan, Postponed):
        yield Unit(plan.batch, plan)
    elif isinstance(plan, _KeptTogether):
        first, *followers = cut(run, plan)
        yield replace(first, followers=followers)
    else:
        yield from cut(run, plan)


def at_worker(run: Run[SlideSettings], unit: Unit, make_plan: MakePlan, cut: Cut) -> Iterator[Unit]:
    """The units that this one stands for.

    The fused steps decode each while this waits at `yield`, so the download is not evicted before the last.
    """
    if isinstance(unit.work, Postponed):
        source, rules = unit.work.source, run.settings.keep_rules()
        with _downloaded(source.files):
            plan = make_plan(run, source)
            yield from cut(run, keep_fraction(plan, rules, run.settings.seed) if rules else plan)
    elif unit.work and unit.followers:
        units = [replace(unit, followers=()), *unit.followers]
        with nullcontext() if all(is_written(run, one.batch.unit) for one in units) else _downloaded(unit.work.files):
            yield from units
    else:
        yield unit


@contextmanager
def _downloaded(files: Sequence[FileInfo]) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(SourceError):  # whatever opens the slide reports it
            held.enter_context(downloaded(files[0].path))
        yield
