"""Who goes into which split and fold. Pure functions of the seed and the ids, whatever their order."""

import hashlib
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from imaging_io.dataset.link import Link
from imaging_io.errors import UsageError
from transforms.core.split_names import TRAIN, UNLABELLED

_Bin = TypeVar("_Bin", str, int)


class Placement(NamedTuple):
    split: str
    fold: int | None = None


class Alias(Placement):
    """A group's placement under another of its keys, which must not count as one more group."""

    group: str

    @classmethod
    def of(cls, group: str, places: Mapping[str, Placement]) -> Self:
        alias = cls(*places[group])
        alias.group = group
        return alias


@dataclass(frozen=True)
class Member:
    """A slide or a series, as splitting sees it. Members that share any key stay together."""

    name: str  # for messages: a path, never a patient
    keys: tuple[str, ...]  # from group_key: all that identify its patient, the surest first; else one of its own
    ties: tuple[str, ...] = ()  # from group_key: what else must not straddle splits, such as its site
    classes: frozenset[Hashable] = frozenset()  # its values in the --stratify column
    split: str | None = None  # where the table puts it
    labelled: bool = True


class Assignment(NamedTuple):
    groups: list[str]  # each member's `group` feature: one key for each patient
    placements: dict[str, Placement]  # by group; a group with no labelled member is in the split `unlabelled`
    aliases: dict[str, str]  # from every other key to a group, so that an append knows them again
    blocks: dict[str, str]  # for each group, one key for all the groups that move with it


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


def with_aliases(earlier: Mapping[str, Placement], link: Link) -> dict[str, Placement]:
    """A dataset's placements by group, and by the other keys that its link remembers."""
    # An alias names one group, which may have no records while another of the same site has.
    ties = [(tie, group) for group, ties in link.ties.items() for tie in ties]
    aliases = [*link.aliases.items(), *ties]
    return {key: Alias.of(group, earlier) for key, group in aliases if group in earlier} | dict(earlier)


def assign(
    members: Sequence[Member],
    shares: Mapping[str, float],
    folds: int | None = None,
    seed: int = 0,
    earlier: Mapping[str, Placement] | None = None,
) -> Assignment:
    """Places every member. Those with a key in `earlier` stay where they were, and the rest even out the shares."""
    earlier = earlier or {}
    patients = _connect([member.keys for member in members], earlier)
    groups = [place.group if isinstance(place := earlier.get(key), Alias) else key for key in patients]
    labelled = {group for group, member in zip(groups, members, strict=True) if member.labelled}
    # A block is what moves as one: patients, and those tied to them.
    links = [
        (group, *(member.ties if group in labelled else ())) for group, member in zip(groups, members, strict=True)
    ]
    block_of = dict(zip(groups, _connect(links, {}), strict=True))
    blocks: dict[str, list[Member]] = defaultdict(list)
    for group, member in zip(groups, members, strict=True):
        if group in labelled:
            blocks[block_of[group]].append(member)
    placed = _place_blocks(blocks, shares, folds, seed, earlier)

    placements = {group: placed[block_of[group]] for group in labelled}
    aliases: dict[str, str] = {}
    for group, member in sorted(zip(groups, members, strict=True), key=lambda pair: pair[0]):
        if group not in labelled:
            before = [earlier[key] for key in member.keys if key in earlier]
            placements.setdefault(group, earlier.get(group) or (before[0] if before else Placement(UNLABELLED)))
        for key in (*member.keys, *(member.ties if group in labelled else ())):
            if key != group:
                aliases.setdefault(key, group)
    return Assignment(groups, placements, dict(sorted(aliases.items())), block_of)


def _connect(key_lists: Sequence[Sequence[str]], known: Collection[str]) -> list[str]:
    """For each list, one key that stands for all the lists that shared keys link it to. A known key is preferred."""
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
) -> dict[str, Placement]:
    fixed = {key: place for key, members in blocks.items() if (place := _fixed_place(members, earlier))}
    strata = _strata(blocks)
    listed = {key for members in blocks.values() for member in members for key in (*member.keys, *member.ties)}
    unlisted = [place for key, place in earlier.items() if key not in listed and not isinstance(place, Alias)]
    splits = {key: place.split for key, place in fixed.items()}
    if len(splits) < len(blocks):
        splits = _deal(strata, shares, splits, Counter(place.split for place in unlisted), seed, "split")
        if empty := sorted(shares.keys() - {*splits.values(), *(place.split for place in unlisted)}):
            raise UsageError(
                f"The split {empty[0]} would be empty: there are {len(shares)} splits, and only {len(blocks)} "
                "group(s) of patients to share out. Add sources, ask for fewer --splits, or check --group_by. "
                "If all scans carry one placeholder for a patient id, add --ignore_patients."
            )
    if not folds:
        return {key: Placement(split) for key, split in splits.items()}
    placed: dict[str, Placement] = {}
    for split in set(splits.values()):
        inside = {key: stratum for key, stratum in strata.items() if splits[key] == split}
        kept = {key: fold for key in inside if key in fixed and (fold := fixed[key].fold) is not None}
        others = Counter(place.fold for place in unlisted if place.split == split and place.fold is not None)
        dealt = _deal(inside, dict.fromkeys(range(folds), 1 / folds), kept, others, seed, "fold")
        if split == TRAIN and len({*dealt.values(), *others}) < folds:
            raise UsageError(f"--folds={folds} needs as many groups, but train has {len(inside)}. Ask for fewer.")
        placed |= {key: Placement(split, fold) for key, fold in dealt.items()}
    return placed


def _fixed_place(members: list[Member], earlier: Mapping[str, Placement]) -> Placement | None:
    """Where the standing dataset or the table has already put a block."""
    members = sorted(members, key=lambda member: member.name)
    before = {earlier[key]: m.name for m in members for key in (*m.keys, *m.ties) if key in earlier}
    asked = {member.split: member.name for member in members if member.split}
    if len(asked) > 1:
        (one, first), (other, second), *_ = asked.items()
        raise UsageError(
            f"The table's split column puts {first} in {one} and {second} in {other}, but they belong to one patient "
            "or group. Mend the column, or pass --splits to draw new splits."
        )
    if not before:
        return Placement(min(asked)) if asked else None
    (place, name), *rest = before.items()
    if rest or place.split == UNLABELLED or asked.keys() - {place.split}:
        raise UsageError(
            f"The patient or group of {name} is in the dataset's split {place.split}, and appending would put it in "
            "another split or fold too. Make the dataset anew with --mode=overwrite, or re-split it with repack."
        )
    return place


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
    """The bins for `count` more blocks of a stratum, of which the bins `have` some, among `totals` of all strata."""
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
