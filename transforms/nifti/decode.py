"""Fills a unit's batch with a scan's values and masks."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from imaging_io.content import check_unchanged
from imaging_io.errors import SourceError
from imaging_io.nifti.onward import Onward
from imaging_io.nifti.slices import Slices
from imaging_io.volumes.scan import Scan
from transforms.core.batch import Batch
from transforms.core.run import Run
from transforms.core.sample import Sample
from transforms.nifti.masks import read_mask
from transforms.nifti.plan import Work
from transforms.nifti.settings import NiftiSettings
from transforms.nifti.survey import scan_of_slices
from transforms.volumes.masks import with_mask
from transforms.volumes.patches import patch_id
from transforms.volumes.plan import plan_volume
from transforms.volumes.planes import as_channels
from transforms.volumes.preview import describe_scan, scan_preview

_BELOW_FAT = -50  # HU; any CT has some air or fat


def decode_unit(run: Run[NiftiSettings], batch: Batch, work: Work) -> Batch:
    settings, survey, outcome = run.settings, work.survey, batch.outcomes[0]
    assert survey.slices
    scan, is_volume = scan_of_slices(survey.slices, settings), settings.unit == "volume"
    levels = list(range(scan.grid[0])) if is_volume else [level for (level,) in work.places]
    # The mask comes first, so that its label map has left the memory before the image comes.
    mask, overlaps = read_mask(survey, levels, work.classes, settings) if work.classes else (None, np.zeros(1, int))
    needed = sorted({at for level in levels for at in _shown(level, scan, settings)})
    block, filled = _read(work, survey.slices, needed, settings)
    planes = {level: row for row, level in enumerate(needed)}
    file = survey.scan._replace(channel=survey.scan.channel + work.channel)
    common = {"id": file.id, "series_uid": file.name, "stack": file.channel, **work.labels}
    if is_volume:
        samples = [_volume(work, block, scan, common, settings)]
    else:
        samples = list(_slices(work, block, planes, scan, common, settings))
    counts = Counter(outcome.counts)
    for at, own in enumerate(() if mask is None else [mask] if is_volume else mask):
        samples[at], found = with_mask(samples[at], own, work.classes, settings)
        counts.update(found)
    counts.update({"overlap_voxels": int(overlaps.sum())} if len(survey.maps) > 1 else {})
    outcome = outcome if work.channel else replace(outcome, counts=counts)  # a file's channels share their mask
    if filled:
        outcome = outcome.warned("Voxels that are NaN or infinite were given the background's value")
    if work.is_middle and not work.channel:
        shown = {level: (block[planes[level]], scan.calibration) for level in levels}
        drawn = None if mask is None else dict(zip(levels, mask, strict=True))
        preview = scan_preview(survey.scan.name, shown, describe_scan(scan), settings, drawn, work.classes)
        preview.save(run, outcome.source)
    return replace(batch, outcomes=(outcome,), samples=tuple(samples))


def _read(work: Work, slices: Slices, levels: list[int], settings: NiftiSettings) -> tuple[np.ndarray, int]:
    path, is_ct = work.survey.scan.file.path, settings.modality == "ct"
    assert work.survey.content
    slices = slices._replace(header=slices.header.channel(work.channel))
    onward = Onward(work.survey.content, 2 * settings.neighbors)
    try:
        block, filled = slices.read(path, levels, work.to_end, settings.floor if is_ct else 0, onward)
    finally:  # a changed file must not pass for a broken one, nor for the one that was planned
        check_unchanged(path, work.survey.content)
    # Only the unit in the middle judges: the slices at a scan's ends may be padding.
    if is_ct and work.is_middle and all(plane.min() > _BELOW_FAT for plane in block):
        raise SourceError(
            "not_hounsfield",
            f"Its values run from {block.min():.4g} to {block.max():.4g}, so they are no Hounsfield units. For MR, PET "
            "or normalised scans pass --modality=mr, pt or other. If it is a label map, put it in --annotations.",
        )
    return block, filled


def _shown(level: int, scan: Scan, settings: NiftiSettings) -> list[int]:
    """The slices that are a record's channels. Past the end of the stack, the last one is shown again."""
    span = range(level - settings.neighbors, level + settings.neighbors + 1)
    return [min(max(at, 0), scan.grid[0] - 1) for at in span]


def _volume(work: Work, block: np.ndarray, scan: Scan, common: Mapping[str, Any], settings: NiftiSettings) -> Sample:
    plan = plan_volume(scan, None)
    # A sheared stack has no affine until it is resampled.
    features = {**common, **(plan.features() if plan.keeps_voxels else {})}
    scan = scan._replace(affine=features.get("affine"), patches=work.places if settings.patch_shape() else None)
    return Sample(block[..., None], features, work.survey.scan.file.path, scan)


def _slices(
    work: Work,
    block: np.ndarray,
    row_of: Mapping[int, int],
    scan: Scan,
    common: Mapping[str, Any],
    settings: NiftiSettings,
) -> Iterator[Sample]:
    assert scan.geometry and scan.spacing
    axes, origin, offsets, _ = scan.geometry
    matrix = np.eye(4)
    matrix[:3, :3] = axes * (1, *scan.spacing)
    for (level,) in work.places:
        matrix[:3, 3] = origin + axes @ offsets[level]
        affine, shown = matrix.ravel().tolist(), _shown(level, scan, settings)
        features = {**common, "id": patch_id(common["id"], (level,)), "slice_index": level}
        features |= {"spacing": list(scan.spacing), "image_position": affine[3:12:4], "affine": affine}
        image = as_channels(block, [row_of[at] for at in shown])
        own = Scan([scan.calibration] * len(shown), scan.spacing, None, image.shape[:2], affine)
        yield Sample(image, features, work.survey.scan.file.path, own)
