"""A record's pixels on their way from one dataset to another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from imaging_io.dataset.encodings import PICTURE_ENCODINGS, decode_image, encode_image, image_shape, stored_dtype
from imaging_io.dataset.index import stored_images
from imaging_io.dataset.manifest import Feature
from transforms.output.records import EncodedImage

_TRIAL_BYTES = 8 * 2**20  # of the input, encoded anew to see how large it comes out
_TRIAL_RECORDS = 16


@dataclass(frozen=True)
class Recoding:
    folder: str
    old: Feature
    new: Feature

    def images(self, rows: pa.Table) -> Iterator[EncodedImage]:
        """The images of these index rows in the new form. They are not decoded where it is the old one."""
        old, dtype = self.old, np.dtype(self.old.type)
        for data, shape in stored_images(self.folder, rows, old):
            if old == self.new:
                yield EncodedImage(data, dtype, shape)
            else:
                image = decode_image(data, old.encoding, old.layout, dtype, shape)
                yield EncodedImage(encode_image(image, str(self.new.encoding), str(self.new.layout)), dtype, shape)

    def lengths(self, rows: pa.Table) -> np.ndarray:
        """The bytes of each new image: exact, but for a new JPEG or PNG, where a trial gives a generous guess."""
        lengths = rows["length"].to_numpy()
        if self.old == self.new:
            return lengths
        if self.new.encoding not in PICTURE_ENCODINGS:
            numbers = np.prod(image_shape(rows, len(self.old.shape)), axis=0)
            return numbers * stored_dtype(self.new.type, self.new.encoding).itemsize
        count = np.clip(_TRIAL_BYTES // lengths.max(), 1, _TRIAL_RECORDS)
        trial = np.unique(np.linspace(0, len(rows) - 1, count).astype(int))
        growth = np.array([len(image.data) for image in self.images(rows.take(trial))]) / lengths[trial]
        return np.ceil(lengths * (growth.mean() + growth.std()) * 1.05).astype(int)
