"""The link from patients to a dataset's groups. It is private, since an id can be tested against its keys.

A key is a hash of a patient's id, or of a --group_by value. A record's `group` is made from the name of one of the
patient's scans instead, which the record stores anyway.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from imaging_io import storage
from imaging_io.dataset.manifest import Manifest
from imaging_io.errors import UsageError

FORMAT_1_FACTS = ("group_aliases", "group_ties")


@dataclass(frozen=True)
class Link:
    groups: Mapping[str, str] = field(default_factory=dict)  # by the patient's main key
    aliases: Mapping[str, str] = field(default_factory=dict)  # from every other key to the main one
    ties: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the keys of --group_by values, by main key

    @classmethod
    def of(cls, folder: str, manifest: Manifest) -> Self:
        """A dataset's link. Raises UsageError where it cannot be had."""
        if manifest.link is None:
            aliases, ties = (manifest.facts.get(name, {}) for name in FORMAT_1_FACTS)
            return cls({}, aliases, ties)
        path = storage.join(folder, manifest.link or "_patients-*.json")
        try:
            return cls.read(path)
        except (FileNotFoundError, PermissionError, ValueError, TypeError):
            raise UsageError(
                f"{path} is missing, damaged or private to the dataset's owner. It links patients to groups, which "
                "an append, new labels and new splits need. Restore it, run as its owner, or build the dataset anew."
            ) from None

    @classmethod
    def read(cls, path: str) -> Self:
        return cls(**json.loads(storage.read_bytes(path)))

    def write(self, path: str) -> None:
        stored = {"groups": self.groups, "aliases": self.aliases, "ties": self.ties}
        storage.write_bytes(path, json.dumps(stored).encode(), private=True)

    def key_of(self, group: str) -> str:
        return self._keys.get(group, group)  # in format 1, a group is its key

    def updated(self, newer: "Link") -> "Link":
        return Link({**self.groups, **newer.groups}, {**self.aliases, **newer.aliases}, {**self.ties, **newer.ties})

    def naming(self, scans: Iterable[tuple[str, str]]) -> Self:
        """With a group for each new key. `scans` has each slide's id or series' UID, and its patient's key."""
        groups, taken = dict(self.groups), set(self.groups.values())
        for scan, key in sorted(scans, key=lambda pair: pair[0]):
            if key not in groups:  # careless anonymisers give several patients' series one UID
                names = (_group_name(scan, attempt) for attempt in itertools.count(len(taken)))
                groups[key] = next(name for name in itertools.chain([_group_name(scan, 0)], names) if name not in taken)
                taken.add(groups[key])
        return replace(self, groups=groups)

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {group: key for key, group in self.groups.items()}


def _group_name(scan: str, attempt: int) -> str:
    return hashlib.blake2b(f"group\0{scan}\0{attempt}".encode(errors="surrogatepass"), digest_size=8).hexdigest()
