"""Fills a unit's batch with stored values."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from imaging_io.dataset.manifest import BOX_CLASSES, Feature
from imaging_io.dicom.frames import Frame
from imaging_io.dicom.keywords import tag_value
from imaging_io.errors import SourceError
from imaging_io.storage import Piece, is_remote
from imaging_io.volumes.scan import Scan
from transforms.cohort.boxes import corners_of, declared_box_classes
from transforms.core.batch import Batch
from transforms.core.run import Run
from transforms.core.sample import Sample
from transforms.dicom.annotations.painting import Painting, painted
from transforms.dicom.block import bytes_read, read_block
from transforms.dicom.boxes import turned_boxes
from transforms.dicom.geometry import slice_affine, volume_scan
from transforms.dicom.preview import preview_of
from transforms.dicom.records import Record
from transforms.dicom.series import id_of
from transforms.dicom.settings import DicomSettings
from transforms.dicom.units import Work
from transforms.volumes.boxes import noting_lost_boxes
from transforms.volumes.masks import with_mask
from transforms.volumes.plan import check_gaps, plan_volume
from transforms.volumes.planes import as_channels
from transforms.volumes.preview import ShownBoxes

# A list has no absent items. One of whole numbers has no stand-in for them either, so it is absent as a whole.
_MISSING_ITEM = {"float": math.nan, "bytes": ""}


def decode_unit(run: Run[DicomSettings], batch: Batch, work: Work) -> Batch:
    settings = run.settings
    batch, block, failed = read_block(batch, list(work.frames.values()), settings.assume_sign)
    row_of = {index: row for row, (index, frame) in enumerate(work.frames.items()) if frame.path not in failed}
    if settings.unit == "slice":
        records = [record for record in work.records if record.level in row_of]
        batch = replace(batch, samples=tuple(_slice(record, work, block, row_of, settings) for record in records))
        if settings.box_columns:
            batch = noting_lost_boxes(batch, [record.labels for record in records], "boxes_off_the_image")
    else:
        try:
            batch = _with_volume(batch, work, block, row_of, settings)
        except SourceError as error:  # too few slices are left
            return batch.stopped(error)
    masks = None
    if work.painting and batch.samples:
        batch, masks = _with_masks(batch, work.painting, row_of, block.shape[1:], settings)
    if work.preview and batch.samples:
        planes = {index: (block[row], work.frames[index]) for index, row in row_of.items()}
        classes = work.painting.classes if work.painting else ()
        boxes = {one.features["slice_index"]: _shown_boxes(one, batch) for one in batch.samples if settings.box_columns}
        preview_of(planes, work.preview, settings, masks, classes, boxes).save(run, batch.samples[0].source)
    return batch


def remote_reads(work: Work) -> list[Piece]:
    """As `read_block` will ask for them."""
    lengths = {frame.path: bytes_read(frame) for frame in work.frames.values() if is_remote(frame.path)}
    return [Piece(path, 0, length) for path, length in lengths.items()] if all(lengths.values()) else []


def _shown_boxes(sample: Sample, batch: Batch) -> ShownBoxes:
    names, classes = sample.features[BOX_CLASSES], declared_box_classes(batch.features)
    return ShownBoxes(corners_of(sample.features), [classes.index(name) + 1 for name in names], names)


def _with_masks(
    batch: Batch, painting: Painting, readable: Collection[int], shape: tuple[int, ...], settings: DicomSettings
) -> tuple[Batch, dict[int, np.ndarray]]:
    """The batch with its samples' masks and its sources' counts, and the masks by slice index."""
    painting = painting.only(readable)
    masks, counts, samples = painted(painting, shape), defaultdict[str, Counter[str]](Counter), []
    is_volume = settings.unit == "volume"
    overlaps = [sum(masks.overlaps)] if is_volume else masks.overlaps
    for sample, mask, shared in zip(
        batch.samples, [masks.values] if is_volume else masks.values, overlaps, strict=True
    ):
        sample, voxels = with_mask(sample, mask, painting.classes, settings)
        voxels = voxels if is_volume else +voxels  # zeros would swell the row of each slice
        counts[sample.source].update({**voxels, "overlap_voxels": shared})
        samples.append(sample)
    outcomes = [replace(outcome, counts=dict(counts.get(outcome.source, {}))) for outcome in batch.outcomes]
    if names := [painting.classes[value] for value in sorted(masks.hidden)]:
        outcomes = [one.warned(f"Later classes cover all of {', '.join(names)}") for one in outcomes]
    batch = replace(batch, samples=tuple(samples), outcomes=tuple(outcomes))
    return batch, dict(zip(painting.levels, masks.values, strict=True))


def _shared_features(record: Record, frame: Frame, work: Work, settings: DicomSettings) -> dict[str, Any]:
    return {
        "id": record.id,
        "study_uid": id_of(frame, "StudyInstanceUID") or None,
        "series_uid": frame.instance.series_uid,
        "stack": record.stack,
        **{keyword: tag_value(keyword, frame.values[work.keywords.index(keyword)]) for keyword in settings.tags},
        **record.labels,
    }


def _slice(record: Record, work: Work, block: np.ndarray, row_of: Mapping[int, int], settings: DicomSettings) -> Sample:
    assert record.level is not None
    frame, shown = work.frames[record.level], [record.level]
    # Past the end of the stack or a long gap, or at a broken file, the slice one step nearer is shown again.
    for distance in range(1, settings.neighbors + 1):
        below, above = (
            at
            if at in row_of and bisect_left(work.long_gaps, at) == bisect_left(work.long_gaps, record.level)
            else nearer
            for at, nearer in ((record.level - distance, shown[0]), (record.level + distance, shown[-1]))
        )
        shown = [below, *shown, above]
    affine = slice_affine(frame)
    features = _shared_features(record, frame, work, settings) | {
        "sop_uid": frame.instance.sop_uid or None,
        "frame": frame.number,
        "slice_index": record.level,
        "spacing": frame.plane.spacing and list(frame.plane.spacing),
        "image_position": frame.position and list(frame.position),
        "affine": affine,
    }
    if settings.box_columns:
        features |= turned_boxes(record.labels, frame)
    image = as_channels(block, [row_of[index] for index in shown])
    calibrations = [work.frames[index].calibration for index in shown]
    scan = Scan(calibrations, frame.plane.spacing, None, image.shape[:2], affine)
    return Sample(image, features, frame.path, scan)


def _with_volume(
    batch: Batch, work: Work, block: np.ndarray, row_of: Mapping[int, int], settings: DicomSettings
) -> Batch:
    """Broken files leave gaps, which Resize bridges as it does any other."""
    frames = [work.frames[index] for index in row_of]
    scan = volume_scan(frames)
    plan = plan_volume(scan, None)
    check_gaps(plan.slices, settings)
    features = _shared_features(work.records[0], frames[0], work, settings)
    if patches := [record.patch for record in work.records if record.patch]:
        scan, features["id"] = scan._replace(patches=patches), batch.outcomes[0].facts["volume"]
    for name, feature in batch.features.items():
        if feature.label and feature.shape:
            features[name] = _without_gaps([features[name][index] for index in row_of], feature)
    if lost := len(block) - len(frames):
        block = block[list(row_of.values())]
        warning = f"The volume was made without {lost} unreadable slice(s)"
        batch = replace(batch, outcomes=tuple(outcome.warned(warning) for outcome in batch.outcomes))
    # A tilted or uneven stack has no affine until it is resampled.
    features |= plan.features() if plan.keeps_voxels else {}
    scan = scan.on_grid(scan.grid, features.get("affine"))
    return replace(batch, samples=(Sample(block[..., None], features, frames[0].path, scan),))


def _without_gaps(values: list[Any], feature: Feature) -> list[Any] | None:
    filled = [_MISSING_ITEM.get(feature.type) if value is None else value for value in values]
    return None if None in filled or all(value is None for value in values) else filled
