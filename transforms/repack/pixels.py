"""A record's arrays on their way from one dataset to another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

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
from imaging_io.dataset.manifest import EMBEDDING, IMAGE, Feature, Features, Manifest, array_features, location_columns
from transforms.repack.settings import RepackSettings

_TRIAL_BYTES = 8 * 2**20  # of the input, encoded anew to see how large it comes out
_TRIAL_RECORDS = 16


def encode_vector(vector: np.ndarray) -> EncodedArray:
    return encode_array(vector, "vector", "vector")


@dataclass(frozen=True)
class Recoding:
    """The arrays of the dataset in `folder`: all that it has, and those that will be written, in their new form.

    Only the image's form can differ. With an `encoder`, the embedding is made anew.
    """

    folder: str
    old: Features
    new: Features
    encoder: Mapping[str, Any] | None = None  # its recipe

    @classmethod
    def of(cls, manifest: Manifest, settings: RepackSettings, encoder: Mapping[str, Any] | None = None) -> Self:
        old = array_features(manifest.features)
        made = {EMBEDDING: encode_vector(np.zeros(encoder["length"], np.float32)).feature} if encoder else {}
        new = {name: {**old, **made}[name] for name in settings.stored_among({**old, **made}, settings.folder)}
        if IMAGE in new:
            image = new[IMAGE] = replace(old[IMAGE], encoding=settings.encoding, layout=settings.layout)
            check_encoding(str(image.encoding), image.type, image.shape)
        return cls(settings.folder, old, new, encoder)

    @property
    def drops_image(self) -> bool:
        return IMAGE in self.old and IMAGE not in self.new

    def read(self, rows: pa.Table) -> Iterator[dict[str, EncodedArray]]:
        """The stored arrays that these index rows' new records need. An image that is dropped still gives its hash."""
        needed = {name: feature for name, feature in self.old.items() if name in self.new or name == IMAGE}
        return (dict(zip(needed, stored, strict=True)) for stored in encoded_arrays(self.folder, rows, needed))

    def written(self, arrays: Mapping[str, EncodedArray]) -> dict[str, EncodedArray]:
        """Those of a record's arrays that are kept, in their new form. One that keeps its form is not decoded."""
        kept = {name: arrays[name] for name in self.new if name in arrays}
        if image := self._recoded_image:
            kept[IMAGE] = encode_array(decode_array(kept[IMAGE]), "intensities", str(image.encoding), str(image.layout))
        return kept

    def lengths(self, rows: pa.Table) -> dict[str, np.ndarray]:
        """The bytes of each new array: exact, but for a new JPEG or PNG, where a trial gives a generous guess."""
        lengths = {
            name: np.full(len(rows), self.encoder["length"] * np.float32().itemsize)
            if self.encoder and name == EMBEDDING
            else rows[location_columns(name)[1]].to_numpy()
            for name in self.new
        }
        return lengths | {IMAGE: self._new_image_lengths(rows, lengths[IMAGE])} if self._recoded_image else lengths

    @property
    def _recoded_image(self) -> Feature | None:
        return None if self.new.get(IMAGE) == self.old.get(IMAGE) else self.new.get(IMAGE)

    def _new_image_lengths(self, rows: pa.Table, old: np.ndarray) -> np.ndarray:
        image = self.new[IMAGE]
        if image.encoding not in PICTURE_ENCODINGS:
            numbers = np.prod([rows[axis] for axis in AXES[-len(image.shape) :]], axis=0)
            return numbers * stored_dtype(image.type, image.encoding).itemsize
        count = np.clip(_TRIAL_BYTES // old.max(), 1, _TRIAL_RECORDS)
        trial = np.unique(np.linspace(0, len(rows) - 1, count).astype(int))
        growth = np.array([len(self.written(one)[IMAGE].data) for one in self.read(rows.take(trial))]) / old[trial]
        return np.ceil(old * (growth.mean() + growth.std()) * 1.05).astype(int)
