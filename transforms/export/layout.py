"""What a tool's layout must say."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from imaging_io import storage
from transforms.export.settings import ExportSettings
from transforms.export.source import ExportSource

Item = TypeVar("Item")  # what one worker writes at a time: a slide or a volume


@dataclass
class ToolTables:
    files: dict[str, bytes]
    notes: list[str] = field(default_factory=list)  # what the user should know before training


class ToolLayout(ABC, Generic[Item]):
    noun: ClassVar[str]  # for an item
    source: ExportSource

    def __init__(self, settings: ExportSettings) -> None:
        self.settings = settings

    @abstractmethod
    def items(self) -> list[Item]:
        """Raises UsageError for whatever the index can show to be wrong."""

    @abstractmethod
    def paths(self, item: Item, /) -> list[str]:
        """The item's files, within the output."""

    @abstractmethod
    def write(self, item: Item, /) -> int:
        """Writes those files, and returns how many records they hold."""

    @abstractmethod
    def tables(self, items: Sequence[Item], /) -> ToolTables:
        """The files that describe all items."""

    def facts(self, records: int) -> dict[str, Any]:
        """For export.json."""
        return {}

    def in_output(self, path: str) -> str:
        return storage.join(self.settings.output, path)
