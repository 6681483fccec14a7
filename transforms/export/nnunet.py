"""The raw dataset of nnU-Net v2."""

import json
import posixpath
import re
from collections.abc import Sequence

import numpy as np

from imaging_io.annotations.classes import BACKGROUND
from imaging_io.dataset.manifest import IMAGE, MASK
from imaging_io.errors import UsageError
from imaging_io.nifti.writing import is_right_angled, write_nifti
from transforms.core.split_names import TRAIN
from transforms.export.layout import ToolTables
from transforms.export.nifti import EXTENSION, NiftiFiles
from transforms.export.tables import TEST, VAL, training_folds
from transforms.export.volume_source import ExportedVolume
from transforms.volumes.features import CHANNEL_NAMES

_FOLDS = 5  # nnU-Net's commands expect this many
_IGNORE = "ignore"  # nnU-Net leaves the voxels of a class with this name out of its loss
_FOLDER_ENDINGS = {TRAIN: "Tr", TEST: "Ts"}


class NnUNet(NiftiFiles):
    def items(self) -> list[ExportedVolume]:
        source = self.source
        if IMAGE not in source.arrays or MASK not in source.arrays:
            raise UsageError(
                f"nnU-Net needs an image and a mask, but {source.folder} stores only {', '.join(source.arrays)}. "
                "Make it with --annotations and without --store, or use --to=nifti."
            )
        if not source.manifest.records(TRAIN):
            raise UsageError(f"{source.folder} has no split named {TRAIN}. Give it one with pipelines.repack --splits.")
        volumes = source.as_cases(super().items())
        if sheared := next((one for one in volumes if not is_right_angled(one.row["affine"])), None):
            raise source.refusal(sheared.row, "has a sheared affine, which nnU-Net cannot read. Use --to=nifti.")
        return volumes

    def paths(self, volume: ExportedVolume) -> list[str]:
        ending = _FOLDER_ENDINGS.get(volume.split, f"_{volume.split}")
        channels = range(len(self._channel_names(volume)))
        images = [f"images{ending}/{volume.case}_{channel:04}{EXTENSION}" for channel in channels]
        return [*images, f"labels{ending}/{volume.case}{EXTENSION}"]

    def write(self, volume: ExportedVolume) -> int:
        *images, mask = map(self.in_output, self.paths(volume))
        for at, record in enumerate((volume, *volume.channels)):
            self._write_image(record, images[at * self._channels :][: self._channels])
        write_nifti(mask, self.source.read(volume, MASK), volume.row["affine"])
        return 1

    def tables(self, volumes: Sequence[ExportedVolume]) -> ToolTables:
        training = [volume for volume in volumes if volume.split == TRAIN]
        tables = ToolTables({"volumes.csv": self.volumes_csv(volumes)})
        if splits := _splits(training, tables.notes):
            tables.files["splits_final.json"] = json.dumps(splits, indent=1).encode()
        description = {
            "channel_names": dict(enumerate(self._channel_names(volumes[0]))),
            "labels": self._labels(),
            "numTraining": len(training),
            "file_ending": EXTENSION,
        }
        tables.files["dataset.json"] = json.dumps(description, indent=1).encode()
        if not re.match(r"Dataset\d{3}_.", posixpath.basename(self.settings.output)):
            tables.notes.append("nnU-Net finds this folder only under a name such as Dataset001_Name, in nnUNet_raw.")
        return tables

    @property
    def _channels(self) -> int:
        return self.source.arrays[IMAGE].shape[-1] or 0

    def _write_image(self, volume: ExportedVolume, paths: Sequence[str]) -> None:
        image = self.source.read(volume, IMAGE)
        if image.dtype.kind == "f" and not all(np.isfinite(plane).all() for plane in image):
            raise self.source.refusal(volume.row, "has NaN or infinite voxels. Replace them in a step of your own.")
        for channel, path in enumerate(paths):
            write_nifti(path, image[..., channel], volume.row["affine"])

    def _channel_names(self, volume: ExportedVolume) -> list[str]:
        """nnU-Net normalises a channel named CT over the whole dataset, and any other volume by volume."""
        modality = self.source.setting("modality") or IMAGE
        usual = modality.upper() if isinstance(modality, str) else "+".join(modality).upper()
        known = dict(enumerate(self.source.manifest.facts.get(CHANNEL_NAMES, ())))
        names = (known.get(record.row.get("stack", 0), usual) for record in (volume, *volume.channels))
        return [name for name in names for _ in range(self._channels)]

    def _labels(self) -> dict[str, int]:
        folder, classes = self.source.folder, self.source.arrays[MASK].classes or ()
        names = [BACKGROUND, *map(str, classes[1:])]
        if not set(names) - {BACKGROUND, _IGNORE}:
            raise UsageError(
                f"The mask of {folder} names no class to learn. Choose regions with --roi_classes, or pass classes= "
                "to with_array."
            )
        if len(set(names)) < len(names) or _IGNORE in names[:-1]:
            raise UsageError(
                f"nnU-Net cannot take the classes {', '.join(map(repr, names))} of {folder}: none may repeat, and "
                f"one named {_IGNORE} must be the last. Rename them with --roi_classes."
            )
        return {name: value for value, name in enumerate(names)}


def _splits(training: Sequence[ExportedVolume], notes: list[str]) -> list[dict[str, list[str]]]:
    """The dataset's folds, or else folds by patient: nnU-Net's own would put a patient's volumes on both sides."""
    folds = [volume.fold for volume in training]
    if not (numbers := training_folds(training)):
        patients = sorted({volume.patient for volume in training})
        fold_of = {patient: at % _FOLDS for at, patient in enumerate(patients)}
        folds, numbers = [fold_of[volume.patient] for volume in training], sorted(set(fold_of.values()))
        if len(numbers) > 1:
            notes.append(f"The dataset has no --folds, so its patients were dealt into {len(numbers)} for nnU-Net.")
    if len(numbers) < 2:
        notes.append("The train split has too few patients for two folds. Train nnU-Net on the fold named all.")
        return []
    if len(numbers) < _FOLDS:
        notes.append(
            f"Train only folds 0 to {len(numbers) - 1}: for any other, nnU-Net splits without regard to patients."
        )
    return [
        {
            TRAIN: [volume.case for volume, fold in zip(training, folds, strict=True) if fold != number],
            VAL: [volume.case for volume, fold in zip(training, folds, strict=True) if fold == number],
        }
        for number in numbers
    ]
