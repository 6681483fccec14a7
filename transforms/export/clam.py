"""The layout of CLAM."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from imaging_io.errors import UsageError
from transforms.core.split_names import TRAIN
from transforms.export.bag_layout import BagLayout
from transforms.export.bag_source import ExportedSlide
from transforms.export.containers import hdf5_file, torch_file
from transforms.export.layout import ToolTables
from transforms.export.tables import TEST, VAL, csv_file, rounds

_ROLES = (TRAIN, VAL, TEST)


class Clam(BagLayout):
    def paths(self, slide: ExportedSlide) -> list[str]:
        return [f"h5_files/{slide.id}.h5", f"pt_files/{slide.id}.pt"]

    def contents(self, slide: ExportedSlide, vectors: np.ndarray, corners: np.ndarray) -> Iterator[bytes]:
        yield hdf5_file({"features": vectors, "coords": corners}, {"/": self.provenance})
        yield torch_file(vectors)

    def tables(self, slides: Sequence[ExportedSlide]) -> ToolTables:
        label = self.label
        if self.source.labels and not label:
            choices = ", ".join(self.source.labels)
            raise UsageError(f"CLAM learns one label, and {self.source.folder} has {choices}. Choose one with --label.")
        others = [name for name in self.source.labels if name != label]
        labels = [label, *others] if label else []
        # CLAM stops at a row whose label is empty.
        listed = [slide for slide in slides if not label or slide.labels[label] is not None]
        rows = ([slide.patient, slide.id, *(slide.labels[name] for name in labels)] for slide in listed)
        columns = ["case_id", "slide_id", "label"] if label else ["case_id", "slide_id"]
        tables, empty = ToolTables({"slides.csv": csv_file(columns, others, rows)}), set[str]()
        for number, roles in enumerate(rounds(listed, needs_val=True)):
            ids = {role: [one.id for one, own in zip(listed, roles, strict=True) if own == role] for role in _ROLES}
            tables.files[f"splits/splits_{number}.csv"] = csv_file(_ROLES, (), itertools.zip_longest(*ids.values()))
            empty.update(role for role in _ROLES if not ids[role])
        if left_out := len(slides) - len(listed):
            tables.notes.append(f"{left_out:,} slide(s) have no {label}, so they have files but are in no table.")
        if empty:
            tables.notes.append(
                f"The splits have no {' or '.join(sorted(empty))} slides, which CLAM needs for training. "
                "Give the dataset --folds=3 or more, or --splits with train, val and test."
            )
        if listed and all(slide.id.isdecimal() for slide in listed):
            tables.notes.append("Every slide id is a number. Have CLAM read slide_id as text, or it misreads them.")
        return tables
