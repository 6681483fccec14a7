"""What an append must know of the dataset that it adds to: the split and fold of each patient who is already there.

A patient is known by several keys: hashes of patient ids, studies, slides and --group_by values. The dataset's link
has the keys from earlier runs. The label table may give more, since patient ids get corrected.
"""

import functools
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from imaging_io.dataset.link import Link
from imaging_io.errors import UsageError
from imaging_io.tables.join import Join
from imaging_io.tables.keys import FOLDER, find_rows
from imaging_io.tables.spec import ROW_NUMBER
from transforms.cohort.members import MemberBuilder, Subject
from transforms.cohort.record_join import (
    Chunks,
    TableRows,
    keyed_chunks,
    patients_by_group,
    record_ids,
    rows_by_slide,
    stored_slides,
)
from transforms.cohort.settings import CohortSettings
from transforms.cohort.slide_names import PATIENT_KINDS, SlideName, row_number, slide_ids
from transforms.cohort.splits import Placement
from transforms.core.split_names import FOLD
from transforms.output.append.earlier import Earlier


def stored_placements(
    earlier: Earlier, join: Join | None, settings: CohortSettings, listed: Sequence[SlideName] = ()
) -> dict[str, Placement]:
    """Each stored patient's placement, under every key. Refuses a table by which one patient lies in two splits."""
    if not earlier.manifest:
        return {}
    found = earlier.count_records("group", "split", FOLD)
    stored = [Placement(earlier.link.key_of(group), split, fold) for group, split, fold in found]
    known = by_every_key(stored, earlier.link)
    if join and stored and (join.table.patient_columns() or join.table.spec.group_by):
        for key, group, source in _keys_in_table(earlier, join, settings, listed):
            if known.setdefault(key, known[group]).side != known[group].side:
                raise UsageError(
                    f"By {join.table.spec.path}, the patient or group of {source} is in another split or fold of "
                    "the dataset too. Mend the table, re-split the dataset with repack, or use --mode=overwrite."
                )
    return known


def by_every_key(placements: Sequence[Placement], link: Link) -> dict[str, Placement]:
    """The placements by each patient's main key, and by the other keys that the link remembers."""
    by_group = {place.group: place for place in placements}
    # A site's alias names just one of its patients, who may have no records. The ties name them all.
    ties = [(tie, group) for group, ties in link.ties.items() for tie in ties]
    return {key: by_group[group] for key, group in (*link.aliases.items(), *ties) if group in by_group} | by_group


def _keys_in_table(
    earlier: Earlier, join: Join, settings: CohortSettings, listed: Sequence[SlideName]
) -> Iterator[tuple[str, str, str]]:
    """Each key that the table gives to stored records, with their group and one of their sources."""
    assert earlier.manifest
    chunks = functools.partial(keyed_chunks, earlier.folder, earlier.manifest, earlier.link)
    table_rows = _stored_rows(earlier, chunks, join, settings, listed)
    rows_of, source_of = defaultdict(set), dict[str, str]()
    for rows in chunks():
        groups = rows["group"].to_pylist()
        source_of |= dict(zip(groups, rows["source"].to_pylist(), strict=True))
        for group, row in zip(groups, table_rows(rows).tolist(), strict=True):
            rows_of[group].add(row)
    builder, nobody = MemberBuilder((), join, settings), Subject("")
    for group, found in rows_of.items():
        own_rows = np.array(sorted(found))
        for key in (*builder.patient_keys(nobody, own_rows), *builder.ties(nobody, own_rows)):
            yield key, group, source_of[group]


def _stored_rows(
    earlier: Earlier, chunks: Chunks, join: Join, settings: CohortSettings, listed: Sequence[SlideName]
) -> TableRows:
    """Looks stored records up in the join that was chosen for the new sources. They need not have a row."""
    assert earlier.manifest
    patients = patients_by_group(join.table, earlier.link)
    if "slide_id" not in earlier.manifest.features:
        return lambda rows: join.rows(record_ids(rows, join.key.kinds, patients))
    slides = stored_slides(chunks, patients)
    if join.key.kind == ROW_NUMBER:
        slides = _numbered_alike(slides, listed)
    ids = slide_ids(slides, join.table, settings.patient_regex)
    if join.key.kind == FOLDER or len(join.key.kinds) > 1:  # the stored slides may all lack a kind, such as a barcode
        has_ids = ids.keys() >= {*join.key.kinds}
        return rows_by_slide(slides, find_rows(join.table, join.key, ids) if has_ids else np.full(len(slides), -1))
    found = np.full(len(slides), -1)
    # The table may name a stored slide by another part of its name than a new one. But slide 7 is not patient 7.
    for kind in ids:
        if kind != FOLDER and (kind in PATIENT_KINDS) == (join.key.kind in PATIENT_KINDS):
            found = np.where(found < 0, join.table.find(join.key.column, ids[kind]), found)
    return rows_by_slide(slides, found)


def _numbered_alike(stored: Sequence[SlideName], listed: Sequence[SlideName]) -> list[SlideName]:
    """The stored slides that a table of row numbers covers: not A-1 and A-2, if it is given for B-1 and B-2."""

    def prefix(slide: SlideName) -> str:
        return slide.slide_id.rstrip(string.digits)

    claims = defaultdict[int | None, set[str]](set)
    for slide in (*stored, *listed):
        claims[row_number(slide)].add(prefix(slide))
    rivals = {name for number, names in claims.items() if number is not None and len(names) > 1 for name in names}
    others = rivals - {*map(prefix, listed)}
    return [slide for slide in stored if prefix(slide) not in others]
