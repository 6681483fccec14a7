"""Tells apart the passes that a scanner made over the body, among frames that share a grid."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from imaging_io.dicom.frames import Frame

_SAME_POSITION_MM = 0.01
_SHORTEST_SWEEP = 3  # slices
_MOST_WOVEN_PASSES = 4  # numbers that make more of them count something else


class _Slice(NamedTuple):
    height: float  # along the normal
    rank: int  # in instance order
    frame: Frame


_Pass = list[_Slice]  # from the lowest slice up


def split_passes(frames: Sequence[Frame], heights: Sequence[float]) -> list[list[Frame]]:
    """Takes frames in instance order. Each result runs upward, and visits no stretch of the body twice."""
    slices = sorted(map(_Slice, heights, itertools.count(), frames))
    levels = np.empty(len(frames), int)
    rises = np.diff([each.height for each in slices], prepend=slices[0].height) > _SAME_POSITION_MM
    levels[[each.rank for each in slices]] = np.cumsum(rises)
    phases = _phases(frames, levels.tolist())
    passes = _grouped(slices, [phases[each.rank] for each in slices])
    return [[each.frame for each in part] for whole in _joined_at_shared_ends(passes) for part in _unwoven(whole)]


def _grouped(slices: _Pass, keys: Iterable[Any]) -> list[_Pass]:
    groups = defaultdict(list)
    for each, key in zip(slices, keys, strict=True):
        groups[key].append(each)
    return [groups[key] for key in sorted(groups)]


def _phases(frames: Sequence[Frame], levels: list[int]) -> Sequence[tuple[float, ...]]:
    """A key for each frame, such that no phase visits a level twice.

    Numbers in the header are believed only if they give just as many phases as there must be, since some scanners
    raise the acquisition number with every slice.
    """
    needed = max(Counter(levels).values())
    if needed == 1:
        return [()] * len(frames)
    numbers = [frame.phase for frame in frames]
    each_number = [[phase[at : at + 1] for phase in numbers] for at in range(len(numbers[0]))]
    for keys in (*each_number, numbers, list(_sweeps(levels))):
        if len(set(keys)) == needed and len(set(zip(keys, levels, strict=True))) == len(frames):
            return keys
    visits: Counter[int] = Counter()
    ranks: list[tuple[float, ...]] = [()] * len(frames)
    for index in sorted(range(len(frames)), key=numbers.__getitem__):
        visits[levels[index]] += 1
        ranks[index] = (visits[levels[index]],)
    return ranks


def _sweeps(levels: list[int]) -> Iterator[tuple[float, ...]]:
    """Counts passes over the body: a new one starts when, in instance order, a level comes again."""
    sweep, seen = 0, set[int]()
    for level in levels:
        if level in seen:
            sweep, seen = sweep + 1, set()
        seen.add(level)
        yield (sweep,)


def _joined_at_shared_ends(passes: list[_Pass]) -> list[_Pass]:
    """Where one pass begins on the slice at which the other ended, they are one, and the second take stands alone."""
    if len(passes) != 2 or min(map(len, passes)) < 2 or passes[0][0].frame.phase[:3] != passes[1][0].frame.phase[:3]:
        return passes
    first, second = passes
    if abs(second[0].height - first[-1].height) <= _SAME_POSITION_MM:
        return [first + second[1:], second[:1]]
    if abs(second[-1].height - first[0].height) <= _SAME_POSITION_MM:
        return [second[:-1] + first, second[-1:]]
    return passes


def _unwoven(slices: _Pass) -> list[_Pass]:
    """Splits passes whose slices lie between each other's, where they would make a striped volume."""
    frames = [each.frame for each in slices]
    # MR takes the odd and the even slices of one volume in turn. In CT, a return to a stretch is another pass.
    is_ct = frames[0].calibration.is_ct
    clues: list[Sequence[Any]] = [[frame.phase[:3] for frame in frames]]
    clues += [[frame.phase for frame in frames], [frame.time for frame in frames]] if is_ct else []
    for keys in clues:
        is_woven = 1 < len(set(keys)) < len(keys) and _interleave(parts := _grouped(slices, keys), slices)
        if is_woven and len(passes := _chained(parts)) <= _MOST_WOVEN_PASSES:
            return passes
    return (_two_sweeps(slices) if is_ct else None) or [slices]


def _step(slices: _Pass) -> float:
    return median_low([b.height - a.height for a, b in itertools.pairwise(slices)] or [0])


def _overlaps(lower: _Pass, upper: _Pass) -> bool:
    """Acquisitions that follow one another may cross by less than a step."""
    slack = min(_step(lower), _step(upper)) if min(len(lower), len(upper)) >= _SHORTEST_SWEEP else 0
    return upper[0].height < lower[-1].height - 0.99 * slack


def _interleave(parts: list[_Pass], slices: _Pass) -> bool:
    """Whether they overlap and crowd each other. Slices that only fill another acquisition's holes belong to it."""
    if not any(itertools.starmap(_overlaps, itertools.pairwise(sorted(parts)))):
        return False
    return bool(np.diff([each.height for each in slices]).min() < 0.75 * _step(max(parts, key=len)))


def _chained(parts: list[_Pass]) -> list[_Pass]:
    """Joins each acquisition to the one that it continues best, if any."""
    chains: list[_Pass] = []
    for part in sorted(parts):
        misses = {}
        for number, chain in enumerate(chains):
            step = max(_step(chain), _step(part))
            if (miss := abs(part[0].height - chain[-1].height - step)) <= 2 * step and not _overlaps(chain, part):
                misses[number] = miss
        if misses:
            best = min(misses, key=misses.__getitem__)
            chains[best] = sorted(chains[best] + part)
        else:
            chains.append(part)
    return sorted(chains, key=lambda chain: min(each.rank for each in chain))


def _two_sweeps(slices: _Pass) -> list[_Pass] | None:
    """Two passes that no number tells apart: in instance order, the table moves evenly, goes back, and does so again.

    Instance numbers may be in any order, so the times, or uneven gaps between all the slices, must bear this out.
    """
    taken = sorted(slices, key=lambda each: each.rank)
    moves = np.diff([each.height for each in taken])
    if len(taken) < 2 * _SHORTEST_SWEEP or (count := _even_run(moves) + 1) == len(taken):
        return None
    first, second = taken[:count], taken[count:]
    if min(count, len(second)) < _SHORTEST_SWEEP or _even_run(moves[count:]) + 1 < len(second):
        return None
    is_numbered = len({(each.frame.instance_number, each.frame.number) for each in taken}) == len(taken)
    is_later = min(each.frame.time for each in second) > max(each.frame.time for each in first)
    is_uneven = _even_run(np.diff([each.height for each in slices])) + 1 < len(slices)
    parts = [sorted(first), sorted(second)]
    return parts if is_numbered and (is_later or is_uneven) and _interleave(parts, slices) else None


def _even_run(moves: np.ndarray) -> int:
    """How many moves, from the first on, are about as long as the first."""
    return int(np.append(np.abs(moves - moves[0]) > abs(moves[0]) / 4, True).argmax())
