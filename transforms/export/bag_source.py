"""A dataset of slides with embeddings, seen as one bag of vectors for each slide."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io import storage
from imaging_io.dataset.bags import bag_labels, find_disagreement
from imaging_io.dataset.index import read_index_file
from imaging_io.dataset.ledger import read_ledger
from imaging_io.dataset.manifest import EMBEDDING, location_columns
from imaging_io.dataset.rows import IndexRows
from imaging_io.dataset.vectors import VectorReader
from imaging_io.errors import UsageError
from transforms.core.split_names import FOLD
from transforms.export.source import ExportSource

_GEOMETRY = ("mpp", "level0_size", "level0_width", "level0_height")
_UNNAMED_ENCODER = "custom"
_BAG_COLUMNS = ("slide_id", "x", "y", "shard", "position", *location_columns(EMBEDDING))
_FEW_FILES = 4  # of the index. A slide lies in more after repack --shuffle


@dataclass(frozen=True)
class ExportedSlide:
    id: str
    patient: str
    split: str
    fold: int | None
    labels: Mapping[str, Any]
    slide_mpp: float  # at level 0
    mpp: float  # of its samples
    level0_size: int
    level0_width: int
    level0_height: int
    index_files: list[str]  # those that list its records, until they are more than a few


class BagSource(ExportSource):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        manifest = self.manifest
        if manifest.kind != "slides":
            raise UsageError(
                f"{folder} holds {manifest.kind} scans, but these layouts are for slides. Use --to=nifti or nnunet."
            )
        feature = manifest.features.get(EMBEDDING)
        if feature is None or feature.role != "vector":
            raise UsageError(f"{folder} has no vector named {EMBEDDING}. Add one with pipelines.repack --encoder.")
        if None in feature.shape:
            raise UsageError(f"The embeddings of {folder} differ in length. Make them again with one encoder.")

    @property
    def encoder(self) -> str:
        """The end of the preset, hub id or folder, as a folder's name."""
        name = str(self.setting("encoder") or "").rstrip("/").rpartition("/")[2]
        return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("._") or _UNNAMED_ENCODER

    @property
    def recipe(self) -> str:
        """What made the vectors, as JSON: null for a step of the user's own."""
        return json.dumps(self.manifest.pixels.get("encoder"), sort_keys=True)

    @property
    def labels(self) -> list[str]:
        return bag_labels(self.manifest.features)

    def slides(self) -> list[ExportedSlide]:
        """In the order of their ids."""
        ledger = read_ledger(storage.join(self.folder, self.manifest.ledger))
        stated = {row.get("slide_id"): row["slide_mpp"] for row in ledger if row["records"] and "slide_mpp" in row}
        files, tables, seen = defaultdict[str, list[str]](list), [], set[tuple[Any, ...]]()
        for index_file in self.manifest.index:
            table = self._distinct_rows(index_file)
            values = list(zip(*(column.to_pylist() for column in table.columns), strict=True))
            tables.append(table.filter([one not in seen for one in values]))
            seen.update(values)
            for name in table["slide_id"].to_pylist():
                if len(files[name]) <= _FEW_FILES:
                    files[name].append(index_file)
        rows = pa.concat_tables(tables).sort_by("slide_id")
        if found := find_disagreement(lambda name: rows[name].combine_chunks(), "slide_id", rows.column_names):
            raise UsageError(
                f"The records of slide {found.bag!r} in {self.folder} differ in {found.feature}, but a bag has one "
                "value of it. Make the dataset again without the step that changes it."
            )
        slides = {row["slide_id"]: row for row in rows.to_pylist()}
        return [self._slide(row, stated.get(name), files[name]) for name, row in slides.items()]

    def bag(self, slide: ExportedSlide) -> tuple[np.ndarray, np.ndarray]:
        """The vectors, and their samples' (x, y) in level-0 pixels, row by row of the slide."""
        if len(slide.index_files) > _FEW_FILES:
            rows = self._all_rows.having("slide_id", slide.id).table()
        else:
            tables = (read_index_file(self.folder, self.manifest, name, _BAG_COLUMNS) for name in slide.index_files)
            rows = pa.concat_tables(table.filter(pc.field("slide_id") == slide.id) for table in tables)
        rows = rows.sort_by([(name, "ascending") for name in ("y", "x", "shard", "position")])
        reader = VectorReader(self.folder, rows, EMBEDDING, self.manifest.features[EMBEDDING])
        vectors = reader.read(np.arange(len(rows)))
        return vectors, np.stack([rows["x"].to_numpy(), rows["y"].to_numpy()], axis=1)

    @cached_property
    def _all_rows(self) -> IndexRows:
        """Without these, each slide of a shuffled dataset would take a pass over the whole index.

        Other datasets do without, since they take each worker 500 MB for 8 million vectors.
        """
        return IndexRows.read(self.folder, self.manifest, _BAG_COLUMNS)

    def _distinct_rows(self, index_file: str) -> pa.Table:
        columns = {"slide_id", "group", "split", FOLD, *_GEOMETRY, *self.labels}
        table = read_index_file(self.folder, self.manifest, index_file, columns)
        return table.group_by(table.column_names, use_threads=False).aggregate([])

    def _slide(self, row: Mapping[str, Any], slide_mpp: float | None, index_files: list[str]) -> ExportedSlide:
        if lacking := [name for name in _GEOMETRY if row.get(name) is None]:
            raise UsageError(
                f"Slide {row['slide_id']!r} of {self.folder} has no {lacking[0]}, which an earlier release did not "
                "store. Make the dataset again with pipelines.wsi."
            )
        return ExportedSlide(
            row["slide_id"],
            row["group"],
            row["split"],
            row.get(FOLD),
            {name: row[name] for name in self.labels},
            slide_mpp or row["mpp"] * self.setting("sample_size") / row["level0_size"],
            **{name: row[name] for name in _GEOMETRY},
            index_files=index_files,
        )
