"""Cuts a series' plan into units of work."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from imaging_io.dataset.manifest import BOX_CLASSES
from imaging_io.dicom.frames import Frame
from imaging_io.dicom.series import geometry, geometry_warnings
from transforms.core.batch import BATCH_BYTES, Batch, Outcome, Unit
from transforms.core.run import Run
from transforms.dicom.annotations.matching import StackMarks
from transforms.dicom.annotations.painting import Painting, planes_of_stack
from transforms.dicom.append import note_frames
from transforms.dicom.geometry import record_shape
from transforms.dicom.plan import SeriesPlan
from transforms.dicom.preview import describe_stack
from transforms.dicom.records import Record, volume_id
from transforms.dicom.settings import DicomSettings
from transforms.volumes.sizes import records_of

_UNIT_BYTES = 15e6


class Work(NamedTuple):
    """What a unit decodes."""

    records: Sequence[Record]
    frames: dict[int, Frame]  # by index within the stack; neighbours too
    depth: int  # of the stack
    keywords: tuple[str, ...]
    preview: Mapping[str, str] | None  # facts, if this unit pictures its stack for the report
    long_gaps: Sequence[int] = ()  # the slices that have no neighbour above, since too many are missing there
    painting: Painting | None = None


def cut_units(run: Run[DicomSettings], plan: SeriesPlan) -> Iterator[Unit]:
    """Units of about 15 MB, each of one stack."""
    if plan.left_out:
        yield Unit(Batch(tuple(plan.left_out), plan.place.part if plan.place else 0, split=plan.split))
    if plan.place is None:
        return
    settings = run.settings
    wanted = sorted([*plan.records, *plan.remade], key=lambda record: (record.stack, record.level))
    by_stack = {number: list(group) for number, group in itertools.groupby(wanted, lambda record: record.stack)}
    sizes = {number: records_of(record_shape(plan.stacks[number], settings), settings) for number in by_stack}
    cuts = {number: list(_cut(plan, records, settings, sizes[number][1])) for number, records in by_stack.items()}
    units_of = Counter(path for chunks in cuts.values() for chunk in chunks for path in plan.paths(chunk))
    stamps, is_volume = note_frames(plan.stamps, plan.stacks, wanted), settings.unit == "volume"
    for number, chunks in cuts.items():
        stack = plan.stacks[number]
        marks, (pieces, size) = plan.marks[number], sizes[number]
        warnings = [*geometry_warnings(stack), *marks.warnings]
        if plan.place.series_in_study > 1:  # kernels, reformats and phases all get the study's label
            warnings.append(f"One of {plan.place.series_in_study} series of its study")
        facts = {"warning": "; ".join(warnings)} if warnings else {}
        facts |= {"volume": volume_id(plan.place.name, number)} if is_volume else {}
        facts |= {"scanner": scanner} if (scanner := stack[0].traits.scanner) else {}
        facts |= {"annotation": marks.layers[0].file.path} if len(marks.layers) == 1 else {}
        planes = planes_of_stack(stack) if marks.layers else None
        found = geometry(stack) if settings.neighbors else None
        long_gaps = found.long_gaps(settings.max_missing) if found else []
        pictured = _pictured(chunks, marks)
        for position, records in enumerate(chunks):
            frames = {at: f for record in records for at, f in record.frames(plan.stacks, settings.neighbors).items()}
            outcomes = tuple(
                Outcome(path, stamp=stamps[path], units=units_of[path], facts=facts, merged=is_volume and order > 0)
                for order, path in enumerate(plan.paths(records))
            )
            inputs = [(at, f.instance.file, f.instance.header, f.number) for at, f in frames.items()]
            drawn = [plan.classes, *(layer.identity for layer in marks.layers)]
            name = run.unit_name(
                inputs, drawn, records, plan.split, plan.place.placement.group, len(stack), facts, long_gaps
            )
            batch = Batch(
                outcomes,
                plan.place.part,
                (plan.place.rank, number, position),
                name,
                plan.split,
                plan.place.placement.group,
                features=plan.features,
            )
            preview = describe_stack(stack) if position == pictured else None
            levels = list(frames) if is_volume else [record.level or 0 for record in records]
            painting = Painting.of(plan.classes, marks.layers, planes, levels) if plan.classes else None
            work = Work(records, frames, len(stack), plan.keywords, preview, long_gaps, painting)
            count = len(records) * (1 if records[0].patch else pieces)
            yield Unit(batch, work, count, count * size)


def _pictured(chunks: Sequence[Sequence[Record]], marks: StackMarks) -> int:
    """Which unit makes the stack's card: the middle one, or the one nearest to the middle of what is drawn."""
    if marks.middle is None:
        boxed = [at for at, chunk in enumerate(chunks) if any(record.labels.get(BOX_CLASSES) for record in chunk)]
        return boxed[len(boxed) // 2] if boxed else len(chunks) // 2
    distances = [min(abs((record.level or 0) - marks.middle) for record in chunk) for chunk in chunks]
    return distances.index(min(distances))


def _cut(plan: SeriesPlan, records: list[Record], settings: DicomSettings, size: int) -> Iterator[Sequence[Record]]:
    if settings.unit == "volume":  # with all of its patches
        yield records
        return
    stack = plan.stacks[records[0].stack]
    format, span = stack[0].instance.format, 2 * settings.neighbors + 1
    # Neighbours at a unit's edges are decoded twice, so such units are longer.
    by_output = min(_UNIT_BYTES * span / size, BATCH_BYTES / (size * 4 / np.dtype(settings.dtype).itemsize))
    frames_held = BATCH_BYTES / (4 * format.rows * format.columns)
    by_input = frames_held - span + 1 if len(records) == len(stack) else frames_held / span
    most = max(1, int(min(by_output, by_input)))

    def own_file(record: Record) -> str | None:
        """A multi-frame file that fails takes its shards with it, so it shares none."""
        frame = stack[record.level or 0]
        return frame.path if frame.instance.frames > 1 else None

    for _, group in itertools.groupby(records, own_file):
        alike = list(group)
        count = math.ceil(len(alike) / most)
        yield from (alike[len(alike) * at // count : len(alike) * (at + 1) // count] for at in range(count))
