"""The flags of the PCA job."""

from dataclasses import dataclass
from typing import Literal

from imaging_io.errors import UsageError
from transforms.core.job_settings import JobSettings, split_paths
from transforms.core.settings import setting

DEFAULT_COMPONENTS = 2
# Enough for the widest embeddings in use. Their covariance takes 52 MB, and a worker holds several.
MAX_COLUMNS = 2560


@dataclass(frozen=True, kw_only=True)
class PCASettings(JobSettings):
    input: tuple[str, ...] = setting(
        help="a CSV or Parquet table (files, a folder or a glob), or a dataset's folder",
        scope="run",
        split=split_paths,
        path=True,
    )
    mode: Literal["error", "overwrite"] = setting(
        "error", help="what to do with finished results in --output", scope="run"
    )
    columns: tuple[str, ...] = setting(
        (), help="a table's feature columns; a Parquet list is a vector (default: all numeric ones but --color_by)"
    )
    header: bool | None = setting(None, help="whether a CSV's first row names its columns (default: as it looks)")
    features: Literal["embedding", "descriptor", "pixels"] | None = setting(
        None,
        help="what a dataset's record gives: its vector, colour and texture, or a 16 x 16 image "
        "(default: embedding where there is one, else descriptor)",
    )
    missing: Literal["error", "drop"] = setting("error", help="what to do with a row that lacks a number")
    standardize: bool = setting(True, help="divide by the sample standard deviation; false only centres")
    components: int | None = setting(None, help="how many to keep (default: 2, or all of --model's)", minimum=1)
    model: str | None = setting(None, help="an earlier model.json, to apply instead of fitting", path=True)
    color_by: str | None = setting(None, help="the column that gives each point of pca.png its colour and marker")

    def check(self) -> None:
        super().check()
        if self.model and (self.columns or not self.standardize):
            raise UsageError("--model has its own columns and scale. Leave out --columns and --standardize.")
