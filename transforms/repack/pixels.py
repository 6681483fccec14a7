"""A record's arrays on their way from one dataset to another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from imaging_io.dataset.arrays import encoded_arrays
from imaging_io.dataset.encodings import (
    AXES,
    PICTURE_ENCODINGS,
    EncodedArray,
    check_encoding,
    decode_array,
    encode_array,
    stored_dtype,
)
from imaging_io.dataset.manifest import IMAGE, Features, Manifest, array_features, location_columns
from transforms.repack.settings import RepackSettings

_TRIAL_BYTES = 8 * 2**20  # of the input, encoded anew to see how large it comes out
_TRIAL_RECORDS = 16


@dataclass(frozen=True)
class Recoding:
    """The arrays of the dataset in `folder`, as they are and as they will be. Only the image can differ."""

    folder: str
    old: Features
    new: Features

    @classmethod
    def of(cls, manifest: Manifest, settings: RepackSettings) -> Self:
        old = array_features(manifest.features)
        image = replace(old[IMAGE], encoding=settings.encoding, layout=settings.layout)
        check_encoding(str(image.encoding), image.type, image.shape)
        return cls(settings.folder, old, old | {IMAGE: image})

    def arrays(self, rows: pa.Table) -> Iterator[dict[str, EncodedArray]]:
        """The arrays of these index rows in their new form. One that keeps its form is not decoded."""
        changed = {name: new for name, new in self.new.items() if new != self.old[name]}
        for stored in encoded_arrays(self.folder, rows, self.old):
            arrays = dict(zip(self.old, stored, strict=True))
            for name, new in changed.items():
                values = decode_array(arrays[name])
                arrays[name] = encode_array(values, "intensities", str(new.encoding), str(new.layout))
            yield arrays

    def lengths(self, rows: pa.Table) -> dict[str, np.ndarray]:
        """The bytes of each new array: exact, but for a new JPEG or PNG, where a trial gives a generous guess."""
        lengths = {name: rows[location_columns(name)[1]].to_numpy() for name in self.old}
        return lengths if self.old == self.new else lengths | {IMAGE: self._new_image_lengths(rows, lengths[IMAGE])}

    def _new_image_lengths(self, rows: pa.Table, old: np.ndarray) -> np.ndarray:
        image = self.new[IMAGE]
        if image.encoding not in PICTURE_ENCODINGS:
            numbers = np.prod([rows[axis] for axis in AXES[-len(image.shape) :]], axis=0)
            return numbers * stored_dtype(image.type, image.encoding).itemsize
        count = np.clip(_TRIAL_BYTES // old.max(), 1, _TRIAL_RECORDS)
        trial = np.unique(np.linspace(0, len(rows) - 1, count).astype(int))
        growth = np.array([len(arrays[IMAGE].data) for arrays in self.arrays(rows.take(trial))]) / old[trial]
        return np.ceil(old * (growth.mean() + growth.std()) * 1.05).astype(int)
