"""The settings of the NIfTI job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from imaging_io.errors import UsageError
from transforms.cohort.settings import CohortSettings
from transforms.core.settings import setting
from transforms.embed.settings import EmbedSettings
from transforms.volumes.region_settings import ScanRegionSettings
from transforms.volumes.settings import VolumeSettings, window_names


@dataclass(frozen=True, kw_only=True)
class NiftiSettings(EmbedSettings, CohortSettings, ScanRegionSettings, VolumeSettings):
    kind: ClassVar[str] = "nifti"
    need_annotations: ClassVar[tuple[str, ...]] = ()

    modality: Literal["ct", "mr", "pt", "other"] = setting(
        "ct", help="what the scans are, which their files do not say; only ct is in Hounsfield units and has a --floor"
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        dtype = cls.implied_dtype(given, window_names(given.get("window", ())), given.get("modality", "ct") == "ct")
        return super().implied(given) | cls.encoder_size(given, "size") | dtype

    def check(self) -> None:
        if self.box_columns:
            raise UsageError(
                "--box_columns is for slides and DICOM: a row cannot name a slice of a NIfTI file, or say which axes "
                "are x and y. Give the regions as label maps, with --annotations."
            )
        super().check()
        if None in self.windows():
            raise UsageError("--window=header is for DICOM, since these files hold no window. Use LOW:HIGH.")
        self.check_for_job([self.modality.upper()], self.shares(), self.encoder)

    def may_have_regions(self) -> bool:
        """Label maps may lie among the scans, with no --annotations."""
        return True
