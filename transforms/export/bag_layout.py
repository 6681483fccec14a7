"""What the layouts with a bag of vectors for each slide share."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from imaging_io import storage
from imaging_io.names import find_column, require_column
from transforms.export.bag_source import BagSource, ExportedSlide
from transforms.export.file_names import check_slide_ids
from transforms.export.layout import ToolLayout
from transforms.export.settings import ExportSettings


class BagLayout(ToolLayout[ExportedSlide]):
    noun = "slide"
    source: BagSource

    def __init__(self, settings: ExportSettings) -> None:
        super().__init__(settings)
        self.source = BagSource(settings.folder)

    @abstractmethod
    def contents(self, slide: ExportedSlide, vectors: np.ndarray, corners: np.ndarray) -> Iterator[bytes]:
        """The bytes of each of its `paths`."""

    def items(self) -> list[ExportedSlide]:
        slides = self.source.slides()
        check_slide_ids((slide.id for slide in slides), self.source.folder)
        return slides

    def write(self, slide: ExportedSlide) -> int:
        vectors, corners = self.source.bag(slide)
        for path, data in zip(self.paths(slide), self.contents(slide, vectors, corners), strict=True):
            storage.write_bytes(self.in_output(path), data)
        return len(vectors)

    def facts(self, records: int) -> dict[str, Any]:
        return {"encoder": self.source.encoder, "encoder_recipe": json.loads(self.source.recipe), "vectors": records}

    @property
    def label(self) -> str | None:
        """The column to learn, where that is known."""
        labels = self.source.labels
        if self.settings.label:
            return require_column(self.settings.label, labels, "--label", self.source.folder)
        return labels[0] if len(labels) == 1 else find_column(self.source.setting("stratify") or "", labels)

    @property
    def provenance(self) -> dict[str, str]:
        """For the root of every HDF5 file, since tools give one encoder's name to different vectors."""
        return {"encoder": self.source.encoder, "encoder_recipe": self.source.recipe}
