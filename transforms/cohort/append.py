"""Where the patients of a standing dataset lie, under every key that an append may know them by."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from imaging_io.errors import UsageError
from imaging_io.tables.labels import Join
from transforms.cohort.placing import CohortSettings, keys_in_table
from transforms.cohort.record_join import extend_join, keyed_chunks
from transforms.cohort.splits import Alias, Placement, with_aliases
from transforms.core.split_names import FOLD
from transforms.output.append.earlier import Earlier
from transforms.slides.settle import SlideName


def placements(
    earlier: Earlier, join: Join | None, settings: CohortSettings, listed: Sequence[SlideName] = ()
) -> dict[str, Placement]:
    """Each group must stay where it is, and so must whoever the table now says that its records belong to."""
    if not earlier.manifest:
        return {}
    found = earlier.count_records("group", "split", FOLD)
    places = {earlier.link.key_of(group): Placement(split, fold) for group, split, fold in found}
    known = with_aliases(places, earlier.link)
    if join and places and (join.table.patient_columns() or join.table.spec.group_by):
        for key, group, source in _keys_now(earlier, join, settings, listed):
            if known.setdefault(key, Alias.of(group, places)) != places[group]:
                raise UsageError(
                    f"By {join.table.spec.path}, the patient or group of {source} is in another split or fold of "
                    "the dataset too. Mend the table, re-split the dataset with repack, or use --mode=overwrite."
                )
    return known


def _keys_now(
    earlier: Earlier, join: Join, settings: CohortSettings, listed: Sequence[SlideName]
) -> Iterator[tuple[str, str, str]]:
    """The table's keys for the dataset's records, whether or not this run lists their files; with group and source."""
    assert earlier.manifest
    chunks = functools.partial(keyed_chunks, earlier.folder, earlier.manifest, earlier.link)
    table_rows = extend_join(join, listed, chunks, earlier.manifest, earlier.link, settings.patient_regex)
    rows_of, source_of = defaultdict(set), dict[str, str]()
    for rows in chunks():
        groups = rows["group"].to_pylist()
        source_of |= dict(zip(groups, rows["source"].to_pylist(), strict=True))
        for group, row in zip(groups, table_rows(rows).tolist(), strict=True):
            rows_of[group].add(row)
    row_sets = (np.array(sorted(found)) for found in rows_of.values())
    for group, keys in zip(rows_of, keys_in_table(join, settings, row_sets), strict=True):
        for key in keys:
            yield key, group, source_of[group]
