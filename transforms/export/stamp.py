"""The layout of STAMP."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from imaging_io.errors import UsageError
from transforms.core.split_names import FOLD, TRAIN
from transforms.export.bag_layout import BagLayout
from transforms.export.bag_source import ExportedSlide
from transforms.export.containers import hdf5_file
from transforms.export.layout import ToolTables
from transforms.export.tables import csv_file, training_folds


class StampTool(BagLayout):
    def paths(self, slide: ExportedSlide) -> list[str]:
        return [f"{self.source.encoder}/{slide.id}.h5"]

    def contents(self, slide: ExportedSlide, vectors: np.ndarray, corners: np.ndarray) -> Iterator[bytes]:
        with np.errstate(over="ignore"):
            halves = vectors.astype(np.float16)
        if not np.isfinite(halves).all():
            raise UsageError(
                f"Slide {slide.id!r} of {self.source.folder} has values that STAMP's float16 cannot hold. "
                "Scale the embeddings to within 65,504, or export to another tool."
            )
        side = self.source.setting("sample_size")
        attributes = {
            **self.provenance,
            "extractor": self.source.encoder,
            "unit": "um",
            "tile_size_um": side * slide.mpp,
            "tile_size_px": side,
            "feat_type": "tile",
        }
        yield hdf5_file({"feats": halves, "coords": (corners * slide.slide_mpp).astype(np.float32)}, {"/": attributes})

    def tables(self, slides: Sequence[ExportedSlide]) -> ToolTables:
        labels, learnt = self.source.labels, self.label
        rows = ([slide.patient, f"{slide.id}.h5", *slide.labels.values()] for slide in slides)
        tables = ToolTables({"slide.csv": csv_file(["PATIENT", "FILENAME"], labels, rows)})
        by_split = defaultdict[str, dict[str, list[ExportedSlide]]](dict)
        for slide in slides:
            by_split[slide.split].setdefault(slide.patient, []).append(slide)
        # STAMP trains on all of a clinical table, so each split has its own.
        for split, patients in by_split.items():
            rows = (
                [patient, own[0].fold, *(_agreed(own, label) for label in labels)] for patient, own in patients.items()
            )
            tables.files[f"clini_{split}.csv"] = csv_file(["PATIENT", FOLD], labels, rows)
        for label in labels:
            if torn := sum(len(_values(own, label)) > 1 for one in by_split.values() for own in one.values()):
                tables.notes.append(
                    f"The slides of {torn:,} patient(s) differ in {label}, so their clinical cell is empty. "
                    "slide.csv has each slide's value."
                )
        if folds := training_folds(slides):
            # STAMP refuses a file of splits with a patient who lacks the label that it learns.
            patients = by_split[TRAIN]
            needed = [learnt] if learnt else labels
            fold_of = {
                patient: own[0].fold
                for patient, own in patients.items()
                if all(_agreed(own, label) is not None for label in needed)
            }
            if left_out := len(patients) - len(fold_of):
                lacking = learnt or "a label; name the one to learn with --label"
                tables.notes.append(f"splits.json leaves out {left_out:,} patient(s) who lack {lacking}.")
            splits = [
                {
                    "train_patients": [patient for patient, own in fold_of.items() if own != fold],
                    "test_patients": [patient for patient, own in fold_of.items() if own == fold],
                }
                for fold in folds
            ]
            tables.files["splits.json"] = json.dumps({"splits": splits}, indent=1).encode()
        return tables


def _values(slides: Sequence[ExportedSlide], label: str) -> set[Any]:
    return {slide.labels[label] for slide in slides} - {None}


def _agreed(slides: Sequence[ExportedSlide], label: str) -> Any:
    values = _values(slides, label)
    return values.pop() if len(values) == 1 else None
