"""Who goes into which split and fold. Pure functions of the seed and the ids, whatever their order."""

import hashlib
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from imaging_io.errors import SourceError, UsageError
from transforms.core.split_names import TRAIN, UNLABELLED

Side = tuple[str, int | None]  # a split, and a fold within it
_Bin = TypeVar("_Bin", str, int)  # a split or a fold


class Placement(NamedTuple):
    """Where the records of a slide or a series go."""

    group: str  # the patient's main key. `Link.naming` turns it into the `group` that records store
    split: str
    fold: int | None = None
    block: str = ""  # one key for all the patients that --group_by, or a shared scan, holds together
    # Why records with no row in the label table are left out. Where this is None, they go to the split `unlabelled`.
    unlabelled_error: SourceError | None = None

    @property
    def side(self) -> Side:
        return self.split, self.fold


@dataclass(frozen=True)
class Member:
    """A slide or a series, as splitting sees it. Members that share any key stay together."""

    name: str  # for messages: a path, never a patient
    keys: tuple[str, ...]  # from group_key: all that identify its patient, the surest first; else one of its own
    ties: tuple[str, ...] = ()  # from group_key: what else must not straddle splits, such as its site
    classes: frozenset[Hashable] = frozenset()  # its values in the --stratify column
    split: str | None = None  # where the table puts it
    labelled: bool = True


def group_key(kind: str, identifier: str) -> str:
    """A hash that is the same in every run, and for ids that differ only in letter case, spaces, - or _."""
    folded = unicodedata.normalize("NFKC", identifier).casefold()
    plain = "".join(folded.split()).replace("_", "-")
    plain = re.sub(r"^0*(\d+)(\.0+)?$", r"\1", plain)  # spreadsheets make 7 or 7.0 of 007
    return hashlib.blake2b(f"{kind}\0{plain}".encode(errors="surrogatepass"), digest_size=8).hexdigest()


def draw(seed: int, purpose: str, identifier: str) -> int:
    """A random 64-bit number that depends on nothing else."""
    text = f"{seed}\0{purpose}\0{identifier}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def assign(
    members: Sequence[Member],
    shares: Mapping[str, float],
    folds: int | None = None,
    seed: int = 0,
    earlier: Mapping[str, Placement] | None = None,
) -> tuple[list[Placement], dict[str, str]]:
    """Each member's placement; and the main key for each of a patient's other keys, which a later append needs.

    On append, `earlier` has the dataset's patients under all their keys. They stay, and newcomers even out the shares.
    A patient with no labelled member is in the split `unlabelled`.
    """
    earlier = earlier or {}
    patients = _connect([member.keys for member in members], earlier)
    groups = [earlier[key].group if key in earlier else key for key in patients]
    labelled = {group for group, member in zip(groups, members, strict=True) if member.labelled}
    # Splits are dealt in blocks: a block is one patient, or all the patients who share a tie such as a site.
    links = [
        (group, *(member.ties if group in labelled else ())) for group, member in zip(groups, members, strict=True)
    ]
    block_of = dict(zip(groups, _connect(links, {}), strict=True))
    blocks: dict[str, list[Member]] = defaultdict(list)
    for group, member in zip(groups, members, strict=True):
        if group in labelled:
            blocks[block_of[group]].append(member)
    placed = _place_blocks(blocks, shares, folds, seed, earlier)

    sides = {group: placed[block_of[group]] for group in labelled}
    aliases: dict[str, str] = {}
    for group, member in sorted(zip(groups, members, strict=True), key=lambda pair: pair[0]):
        if group not in labelled:
            before = [earlier[key].side for key in (group, *member.keys) if key in earlier]
            sides.setdefault(group, before[0] if before else (UNLABELLED, None))
        for key in (*member.keys, *(member.ties if group in labelled else ())):
            if key != group:
                aliases.setdefault(key, group)
    return [Placement(group, *sides[group], block_of[group]) for group in groups], dict(sorted(aliases.items()))


def _connect(key_lists: Sequence[Sequence[str]], known: Collection[str]) -> list[str]:
    """Lists that share a key, directly or through others, get one and the same key: a `known` one if possible."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while (above := parent.setdefault(key, key)) != key:
            parent[key] = key = parent[above]
        return key

    for first, *others in key_lists:
        for key in others:
            parent[root(key)] = root(first)
    best: dict[str, tuple[bool, int, int, str]] = {}
    for keys in key_lists:
        for rank, key in enumerate(keys):
            candidate = (key not in known, rank, -len(keys), key)
            best[root(key)] = min(best.get(root(key), candidate), candidate)
    return [best[root(keys[0])][-1] for keys in key_lists]


def _place_blocks(
    blocks: Mapping[str, list[Member]],
    shares: Mapping[str, float],
    folds: int | None,
    seed: int,
    earlier: Mapping[str, Placement],
) -> dict[str, Side]:
    fixed = {key: side for key, members in blocks.items() if (side := _fixed_side(members, earlier))}
    strata = _strata(blocks)
    listed = {key for members in blocks.values() for member in members for key in (*member.keys, *member.ties)}
    # Patients of the dataset whom this run does not list. Each counts once, under the main key.
    unlisted = [place for key, place in earlier.items() if key not in listed and key == place.group]
    splits = {key: split for key, (split, _) in fixed.items()}
    if len(splits) < len(blocks):
        splits = _deal(strata, shares, splits, Counter(place.split for place in unlisted), seed, "split")
        if empty := sorted(shares.keys() - {*splits.values(), *(place.split for place in unlisted)}):
            raise UsageError(
                f"The split {empty[0]} would be empty: there are {len(shares)} splits, and only {len(blocks)} "
                "group(s) of patients to share out. Add sources, ask for fewer --splits, or check --group_by. "
                "If all scans carry one placeholder for a patient id, add --ignore_patients."
            )
    if not folds:
        return {key: (split, None) for key, split in splits.items()}
    placed: dict[str, Side] = {}
    for split in set(splits.values()):
        inside = {key: stratum for key, stratum in strata.items() if splits[key] == split}
        kept = {key: fold for key, (_, fold) in fixed.items() if key in inside and fold is not None}
        others = Counter(place.fold for place in unlisted if place.split == split and place.fold is not None)
        dealt = _deal(inside, dict.fromkeys(range(folds), 1 / folds), kept, others, seed, "fold")
        if split == TRAIN and len({*dealt.values(), *others}) < folds:
            raise UsageError(f"--folds={folds} needs as many groups, but train has {len(inside)}. Ask for fewer.")
        placed |= {key: (split, fold) for key, fold in dealt.items()}
    return placed


def _fixed_side(members: list[Member], earlier: Mapping[str, Placement]) -> Side | None:
    """Where a block must go: on append where it already is, or else where the table's split column says."""
    members = sorted(members, key=lambda member: member.name)
    before = {earlier[key].side: m.name for m in members for key in (*m.keys, *m.ties) if key in earlier}
    asked = {member.split: member.name for member in members if member.split}
    if len(asked) > 1:
        (one, first), (other, second), *_ = asked.items()
        raise UsageError(
            f"The table's split column puts {first} in {one} and {second} in {other}, but they belong to one patient "
            "or group. Mend the column, or pass --splits to draw new splits."
        )
    if not before:
        return (min(asked), None) if asked else None
    (side, name), *rest = before.items()
    split, _ = side
    if rest or split == UNLABELLED or asked.keys() - {split}:
        raise UsageError(
            f"The patient or group of {name} is in the dataset's split {split}, and appending would put it in "
            "another split or fold too. Make the dataset anew with --mode=overwrite, or re-split it with repack."
        )
    return side


def _strata(blocks: Mapping[str, list[Member]]) -> dict[str, str]:
    """Each block's rarest class, counted in blocks."""
    classes = {
        key: {repr(value) for member in members for value in member.classes if value is not None}
        for key, members in blocks.items()
    }
    counts = Counter(value for values in classes.values() for value in values)
    return {key: min(values, key=lambda value: (counts[value], value), default="") for key, values in classes.items()}


def _deal(
    strata: Mapping[str, str],
    shares: Mapping[_Bin, float],
    fixed: Mapping[str, _Bin],
    elsewhere: Mapping[_Bin, int],
    seed: int,
    purpose: str,
) -> dict[str, _Bin]:
    """Gives each bin its share of each stratum, to within one block. Odd blocks go where the total lags most."""
    by_stratum: dict[str, list[str]] = defaultdict(list)
    for key in sorted(strata, key=lambda key: (draw(seed, purpose, key), key)):
        by_stratum[strata[key]].append(key)
    dealt = dict(fixed)
    totals = Counter(elsewhere) + Counter(fixed.values())
    for stratum in sorted(by_stratum, key=lambda stratum: (len(by_stratum[stratum]), stratum)):
        keys = by_stratum[stratum]
        free = [key for key in keys if key not in fixed]
        # Blocks that are not listed again have no known class, so they count only where there are no classes.
        have = Counter(fixed[key] for key in keys if key in fixed) + Counter(elsewhere if stratum == "" else {})
        bins = _fill(len(free), shares, have, totals)
        dealt.update(zip(free, bins, strict=True))
        totals.update(bins)
    # Rounding must not leave a bin empty while another can spare a block. The commonest class gives it.
    for empty in sorted(name for name in shares if not totals[name]):
        if spare := [key for key, name in dealt.items() if key not in fixed and totals[name] > 1]:
            key = max(reversed(spare), key=lambda key: totals[dealt[key]])
            totals.update({dealt[key]: -1, empty: 1})
            dealt[key] = empty
    return dealt


def _fill(count: int, shares: Mapping[_Bin, float], have: Counter[_Bin], totals: Counter[_Bin]) -> Iterable[_Bin]:
    """Bins for `count` more blocks of one stratum. `have` counts its blocks in each bin so far, and `totals` all."""
    names = sorted(shares)
    short = {name: round(shares[name] * (have.total() + count) - have[name], 9) for name in names}
    short_in_all = {name: shares[name] * (totals.total() + count) - totals[name] for name in names}
    bins = []
    for _ in range(count):
        name = max(names, key=lambda name: (math.floor(short[name]), short[name] > 0, short_in_all[name]))
        short[name] -= 1
        short_in_all[name] -= 1
        bins.append(name)
    return bins
