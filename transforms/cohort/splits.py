"""Who goes into which split and fold. Pure functions of the seed and the ids, whatever their order."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from imaging_io.errors import SourceError, UsageError
from transforms.cohort.dealing import deal
from transforms.core.split_names import TRAIN, UNLABELLED

Side = tuple[str, int | None]  # a split, and a fold within it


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
    classes: dict[str, frozenset[Hashable]] = {}
    for group, member in zip(groups, members, strict=True):
        if group in labelled:
            classes[group] = classes[group] | member.classes if group in classes else member.classes
            blocks[block_of[group]].append(member)
    strata: dict[str, list[str]] = defaultdict(list)
    for group, stratum in _strata(classes).items():
        strata[block_of[group]].append(stratum)
    placed = _place_blocks(blocks, strata, shares, folds, seed, earlier)

    sides = {group: placed[block_of[group]] for group in labelled}
    aliases: dict[str, str] = {}
    for number in sorted(range(len(groups)), key=groups.__getitem__):
        group, member = groups[number], members[number]
        if group not in labelled:
            before = [earlier[key].side for key in (group, *member.keys) if key in earlier]
            sides.setdefault(group, before[0] if before else (UNLABELLED, None))
        for key in (*member.keys, *(member.ties if group in labelled else ())):
            if key != group:
                aliases.setdefault(key, group)
    return [Placement(group, *sides[group], block_of[group]) for group in groups], {
        key: aliases[key] for key in sorted(aliases)
    }


def _connect(key_lists: Sequence[Sequence[str]], known: Collection[str]) -> list[str]:
    """Lists that share a key, directly or through others, get one and the same key: a `known` one if possible."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while (above := parent.setdefault(key, key)) != key:
            parent[key] = key = parent[above]
        return key

    if all(len(keys) == 1 for keys in key_lists):
        return [keys[0] for keys in key_lists]
    for keys in key_lists:
        for key in keys[1:]:
            parent[root(keys[0])] = root(key)
    roots = [root(keys[0]) for keys in key_lists]
    best: dict[str, tuple[bool, int, int, str]] = {}
    for top, keys in zip(roots, key_lists, strict=True):
        for rank, key in enumerate(keys if known else keys[:1]):
            candidate = (key not in known, rank, -len(keys), key)
            if top not in best or candidate < best[top]:
                best[top] = candidate
    return [best[top][-1] for top in roots]


def _place_blocks(
    blocks: Mapping[str, list[Member]],
    strata: Mapping[str, list[str]],
    shares: Mapping[str, float],
    folds: int | None,
    seed: int,
    earlier: Mapping[str, Placement],
) -> dict[str, Side]:
    fixed = {key: side for key, members in blocks.items() if (side := _fixed_side(members, earlier))}
    listed = {key for block in blocks.values() for one in block for key in (*one.keys, *one.ties)} if earlier else ()
    # Patients of the dataset whom this run does not list. Each counts once, under the main key.
    unlisted = [place for key, place in earlier.items() if key not in listed and key == place.group]
    splits = {key: split for key, (split, _) in fixed.items()}
    if len(splits) < len(blocks):
        splits = deal(strata, shares, splits, Counter(place.split for place in unlisted), partial(draw, seed, "split"))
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
        inside = {key: patients for key, patients in strata.items() if splits[key] == split}
        kept = {key: fold for key, (_, fold) in fixed.items() if key in inside and fold is not None}
        others = Counter(place.fold for place in unlisted if place.split == split and place.fold is not None)
        dealt = deal(inside, dict.fromkeys(range(folds), 1 / folds), kept, others, partial(draw, seed, "fold"))
        if split == TRAIN and len({*dealt.values(), *others}) < folds:
            raise UsageError(f"--folds={folds} needs as many groups, but train has {len(inside)}. Ask for fewer.")
        placed |= {key: (split, fold) for key, fold in dealt.items()}
    return placed


def _fixed_side(members: list[Member], earlier: Mapping[str, Placement]) -> Side | None:
    """Where a block must go: on append where it already is, or else where the table's split column says."""
    if not earlier and not any(member.split for member in members):
        return None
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


def _strata(classes: Mapping[str, frozenset[Hashable]]) -> dict[str, str]:
    """Each patient's rarest class, counted in patients."""
    kinds, counts = Counter(classes.values()), Counter[str]()
    names = {kind: {repr(value) for value in kind if value is not None} for kind in kinds}
    for kind, patients in kinds.items():
        counts.update(dict.fromkeys(names[kind], patients))
    rarest = {kind: min(names[kind], key=lambda name: (counts[name], name), default="") for kind in kinds}
    return {group: rarest[kind] for group, kind in classes.items()}
