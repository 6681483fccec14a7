"""The flags of the export job."""

from dataclasses import dataclass
from typing import Literal

from imaging_io import storage
from imaging_io.errors import UsageError
from transforms.core.job_settings import JobSettings
from transforms.core.settings import setting


@dataclass(frozen=True, kw_only=True)
class ExportSettings(JobSettings):
    input: tuple[str, ...] = setting(
        help="the folder of a dataset: of slides with embeddings, or of volumes",
        scope="run",
        split=lambda text: [text],
        path=True,
    )
    to: Literal["trident", "clam", "stamp", "nifti", "nnunet"] = setting(
        help="the layout to write: trident, clam or stamp for slides, nifti or nnunet for volumes"
    )
    label: str | None = setting(
        None, help="the column that clam or stamp is to learn (default: the only one, or that of --stratify)"
    )
    mode: Literal["error", "overwrite"] = setting(
        "error", help="what to do with a finished export in --output", scope="run"
    )

    @property
    def folder(self) -> str:
        return storage.absolute(self.input[0])

    def check(self) -> None:
        super().check()
        if len(self.input) > 1:
            raise UsageError("--input must be one dataset. Export each to a folder of its own.")
        if self.label and self.to not in ("clam", "stamp"):
            raise UsageError(f"--label is for clam and stamp; the table of {self.to} holds every label. Leave it out.")
