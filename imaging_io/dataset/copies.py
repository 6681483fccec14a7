"""Finds patients whose records have the same pixels: one scan that was anonymised twice, or is in two collections."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import fastcrc
import numpy as np
import pyarrow as pa

from imaging_io.dataset.arrays import encoded_arrays
from imaging_io.dataset.encodings import AXES, decode_array, encode_image
from imaging_io.dataset.index import read_index_files
from imaging_io.dataset.manifest import IMAGE, INDEX_COLUMNS, PIXEL_HASH, Manifest

# In a scan, noise makes most neighbouring pixels differ. In air or glass, only those at the rim of the field do.
_LEAST_DETAIL = 0.05
KEY_COLUMNS = ("crc32c", "length", PIXEL_HASH)  # `pixel_keys` needs those of them that the index has


def pixel_hash(image: np.ndarray) -> int:
    """Stands in for an image that is not stored. It has 63 bits, since no bytes are left to confirm a match with.

    It is negative for a blank image.
    """
    checksum = fastcrc.crc64.xz(encode_image(image, "raw")) >> 1
    return ~checksum if _is_blank(image) else checksum


def pixel_keys(rows: pa.Table) -> np.ndarray:
    """A number for each index row, which is the same for the same image."""
    if "crc32c" not in rows.column_names:
        return rows[PIXEL_HASH].to_numpy()
    return rows["crc32c"].to_numpy() | rows["length"].to_numpy() << 32


def find_copies(folder: str, manifest: Manifest, apart: Sequence[str]) -> list[set[str]]:
    """Sets of groups that share an image which is not blank, among records that differ in the columns `apart`."""
    suspects = _suspects(folder, manifest, apart)
    if not len(suspects):
        return []
    groups, rows_with = suspects["group"].to_pylist(), defaultdict[int, dict[str, int]](dict)
    for row, key in enumerate(pixel_keys(suspects).tolist()):
        rows_with[key].setdefault(groups[row], row)
    sets = {group: {group} for group in groups}
    for row_of in rows_with.values():
        if row_of.keys() <= sets[next(iter(row_of))]:
            continue
        for rows in _alike(folder, manifest, suspects, list(row_of.values())):
            joined = set[str]().union(*(sets[groups[row]] for row in rows))
            sets |= dict.fromkeys(joined, joined)
    return list({min(joined): joined for joined in sets.values() if len(joined) > 1}.values())


def _suspects(folder: str, manifest: Manifest, apart: Sequence[str]) -> pa.Table:
    """The index rows whose image has the checksum of one in a record that differs in the columns `apart`."""
    keys, sides, numbers = [np.empty(0, np.int64)], [np.empty(0, np.int32)], dict[tuple[object, ...], int]()
    for rows in read_index_files(folder, manifest, [*apart, *KEY_COLUMNS]):
        values = zip(*(rows[column].to_pylist() for column in apart), strict=True)
        sides.append(np.array([numbers.setdefault(side, len(numbers)) for side in values], np.int32))
        keys.append(pixel_keys(rows))
    order = np.concatenate(keys).argsort()
    key, side = np.concatenate(keys)[order], np.concatenate(sides)[order]
    shared = np.unique(key[1:][(key[1:] == key[:-1]) & (side[1:] != side[:-1])])
    if not len(shared):
        return pa.table({})
    columns = ["group", *AXES, *INDEX_COLUMNS, *KEY_COLUMNS]
    tables = read_index_files(folder, manifest, columns)
    return pa.concat_tables(rows.filter(np.isin(pixel_keys(rows), shared)) for rows in tables).combine_chunks()


def _alike(folder: str, manifest: Manifest, suspects: pa.Table, rows: list[int]) -> list[list[int]]:
    """Sets of these rows whose images are not blank and have the same bytes. Checksums alone may agree by chance."""
    if IMAGE not in manifest.features:
        return [rows] if suspects[PIXEL_HASH][rows[0]].as_py() >= 0 else []
    arrays = {IMAGE: manifest.features[IMAGE]}
    images = (image for row in rows for (image,) in encoded_arrays(folder, suspects.slice(row, 1), arrays))
    first = next(images)
    if _is_blank(decode_array(first)):
        return []
    by_bytes = defaultdict(list)
    for row, image in zip(rows, itertools.chain([first], images), strict=True):
        by_bytes[bytes(image.data)].append(row)
    return [same for same in by_bytes.values() if len(same) > 1]


def _is_blank(image: np.ndarray) -> bool:
    planes = image if image.ndim == 4 else image[None]
    changes = (plane[:, 1:] != plane[:, :-1] for plane in planes)
    # The first test is implied by the second, and settles nearly every image many times sooner.
    return all(_is_rare(changed) and _is_rare(changed.any(axis=-1)) for changed in changes)


def _is_rare(changed: np.ndarray) -> bool:
    return bool(np.count_nonzero(changed) <= _LEAST_DETAIL * changed.size)
