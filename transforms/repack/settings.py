"""The flags of repack."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from imaging_io import storage
from imaging_io.dataset.manifest import IMAGE, Feature, Manifest, finished_manifest
from imaging_io.errors import UsageError
from transforms.cohort.settings import CohortSettings, job_moves_pixels
from transforms.core.folder import lies_within
from transforms.core.like import job_settings
from transforms.core.settings import setting
from transforms.embed.settings import EmbedSettings

ROW = "row"
_NO_IMAGE = Feature("uint8", encoding="raw", layout="hwc")  # gives the settings values, which nothing then uses


@dataclass(frozen=True, kw_only=True)
class RepackSettings(EmbedSettings, CohortSettings):
    input: tuple[str, ...] = setting(
        help="the dataset's folder, which is only read", scope="run", split=lambda text: [text]
    )
    mode: Literal["error", "overwrite", "ignore"] = setting(
        "error", help="what to do with a finished dataset in --output; an unfinished one resumes", scope="run"
    )
    format: Literal["tfrecord", "parquet", "webdataset"] | None = setting(  # type: ignore[assignment]
        None, help="the shards' file format (default: the input's)"
    )
    encoding: Literal["jpeg", "png", "raw", "vector"] | None = setting(  # type: ignore[assignment]
        None, help="how pixels are stored; vector is a flat list in Parquet (default: the input's, copied as they are)"
    )
    layout: Literal["hwc", "chw"] | None = setting(  # type: ignore[assignment]
        None, help="order of the axes, for raw and vector (default: the input's)"
    )
    fraction: float = setting(
        1.0, help="share of each split's records to keep, and with --stratify of each class's", above=0, maximum=1
    )
    shuffle: bool = setting(False, help="put each split's records in one random order, across all its shards")
    row_numbers: bool | None = setting(
        None, help="store a feature `row`, from 1 to N without gaps (default: only if the input has it)"
    )
    accept_failed: bool = setting(
        False, help="take an input in which more sources failed than its run allowed", scope="run"
    )

    @property
    def folder(self) -> str:
        return storage.absolute(self.input[0])

    @property
    def kind(self) -> str:  # type: ignore[override]
        return finished_manifest(self.folder).kind

    def moves_pixels(self) -> bool:
        return job_moves_pixels(job_settings(finished_manifest(self.folder))[0])

    def check(self) -> None:
        if self.box_columns:
            raise UsageError(
                "Repack keeps a dataset's boxes, but cannot place new ones, since records do not say how their pixels "
                "moved. Give --box_columns to the job that reads the scans."
            )
        if len(self.input) > 1:
            raise UsageError("--input takes one dataset. To join cohorts, build one with --mode=append.")
        if self.stratify and not (self.fraction < 1 or self.splits or self.folds):
            raise UsageError("--stratify does nothing alone. Add --fraction, --splits or --folds.")
        if self.format:  # the other checks wait for `resolved`
            super().check()

    def resolved(self) -> Self:
        """These settings, checked against the input, with what was left open taken from it."""
        manifest = finished_manifest(self.folder)
        self._check_input(manifest)
        image = manifest.features.get(IMAGE, _NO_IMAGE)
        format_name = self.format or manifest.format
        encoding = self.encoding or (
            "raw" if image.encoding == "vector" and format_name != "parquet" else image.encoding
        )
        layout = self.layout or (image.layout if encoding in ("raw", "vector") else "hwc")
        numbered = manifest.settings.get("row_numbers", False) if self.row_numbers is None else self.row_numbers
        return replace(self, format=format_name, encoding=encoding, layout=layout, row_numbers=numbered)  # type: ignore[arg-type]

    def _check_input(self, manifest: Manifest) -> None:
        output = storage.absolute(self.output)
        if lies_within(self.folder, output) or lies_within(output, self.folder):
            raise UsageError(
                f"--output must lie apart from --input, which is never changed. Name a folder beside {self.folder}."
            )
        if not manifest.records():
            raise UsageError(f"{self.folder} holds no records. Its sources.csv says why.")
        if self.encoder and IMAGE not in manifest.features:
            raise UsageError(
                f"{self.folder} stores no images to embed. Give --encoder to the job that reads the scans."
            )
        if self.encoder and job_settings(manifest)[0].get("center", "0") != "0":
            raise UsageError(
                f"--encoder takes values from 0 to 1, but {self.folder} was made with --center. Rebuild it."
            )
        if manifest.too_many_failed and not self.accept_failed:
            raise UsageError(
                f"{self.folder} lacks {manifest.sources['failed']} failed source(s), more than its run allowed. "
                "Mend what its sources.csv names, or pass --accept_failed to repack the rest."
            )
