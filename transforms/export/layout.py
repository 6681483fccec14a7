"""What a tool's layout must say."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from imaging_io.names import find_column, require_column
from transforms.export.settings import ExportSettings
from transforms.export.source import BagSource, ExportedSlide


@dataclass
class ToolTables:
    files: dict[str, bytes]
    notes: list[str] = field(default_factory=list)  # what the user should know before training


@dataclass(frozen=True)
class ToolLayout(ABC):
    source: BagSource
    settings: ExportSettings

    @abstractmethod
    def paths(self, slide: ExportedSlide) -> list[str]:
        """The slide's files, within the output."""

    @abstractmethod
    def contents(self, slide: ExportedSlide, vectors: np.ndarray, corners: np.ndarray) -> Iterator[bytes]:
        """The bytes of each of its `paths`."""

    @abstractmethod
    def tables(self, slides: Sequence[ExportedSlide]) -> ToolTables:
        """The files that describe all slides."""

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
