"""The dataset that is exported."""

from typing import Any

from imaging_io.dataset.manifest import finished_manifest
from imaging_io.errors import UsageError
from transforms.core.like import job_settings


class ExportSource:
    def __init__(self, folder: str) -> None:
        self.folder, self.manifest = folder, finished_manifest(folder)
        if not self.manifest.records():
            raise UsageError(f"{folder} has no records to export. Its sources.csv says why.")

    def setting(self, name: str) -> Any:
        """As the latest job that had it gave it. A repacked dataset keeps the settings of those before it."""
        return next((one[name] for one in reversed(job_settings(self.manifest)) if one.get(name)), None)

    @property
    def labels(self) -> list[str]:
        return [name for name, feature in self.manifest.features.items() if feature.label]
