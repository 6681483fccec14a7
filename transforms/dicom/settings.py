"""The settings of the DICOM job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from imaging_io.dataset.manifest import EMBEDDING, MASK
from imaging_io.errors import UsageError
from transforms.cohort.settings import CohortSettings
from transforms.core.settings import setting, suggestion
from transforms.embed.settings import EmbedSettings
from transforms.volumes.region_settings import ScanRegionSettings
from transforms.volumes.settings import VolumeSettings, window_names

if TYPE_CHECKING:
    from imaging_io.dicom.conditions import Condition

_MODALITY_CODES = {"MRI": "MR", "PET": "PT", "SPECT": "NM", "XRAY": "DX,CR", "X-RAY": "DX,CR"}
_RSNA = {"size": "224", "interpolation": "linear", "aspect": "stretch", "floor": -1000, "window": "-1000:400"}


def _split_filters(text: str) -> list[str]:
    from imaging_io.dicom.conditions import split_conditions  # not at the top, since --help must not wait for pydicom

    return split_conditions(text)


@dataclass(frozen=True, kw_only=True)
class DicomSettings(ScanRegionSettings, EmbedSettings, CohortSettings, VolumeSettings):
    kind: ClassVar[str] = "dicom"

    preset: Literal["rsna"] | None = setting(
        None, help="the RSNA pulmonary-embolism recipe: 224 x 224 x 3 float32 in [-0.25, 0.75], with `label`"
    )
    modality: tuple[str, ...] = setting(("CT",), help="which to take; others are skipped", scope="remedy")
    series_filter: tuple[str, ...] = setting(
        (),
        help="take only files in which each KEYWORD:REGEX or comparison holds: ImageType:ORIGINAL,SliceThickness<=3",
        scope="remedy",
        split=_split_filters,
    )
    plane: tuple[Literal["axial", "coronal", "sagittal"], ...] = setting(
        (), help="take only series that were scanned or reformatted nearest to these planes", scope="remedy"
    )
    min_slices: int = setting(1, help="skip series, or stacks within one, of fewer slices", scope="remedy", minimum=1)
    best_series: bool = setting(
        False,
        help="take one series of each study: a labelled or annotated one, then an axial one, then that of most slices",
        scope="remedy",
    )
    tags: tuple[str, ...] = setting((), help="DICOM keywords to store in each record")
    assume_rescale: tuple[float, ...] = setting(
        (), help="SLOPE,INTERCEPT for CT files that have no rescale", scope="remedy"
    )
    assume_sign: Literal["signed", "unsigned"] | None = setting(
        None,
        help="how to read CT that is called unsigned but may hold negative values (default: as its pixels show)",
        scope="remedy",
    )
    also_take: tuple[Literal["not_hounsfield", "projection", "bolus_tracking"], ...] = setting(
        (), help="kinds of image to take, though they are no plain scans", scope="remedy"
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        preset: dict[str, Any] = dict(_RSNA, orientation="native") if given.get("preset") else {}
        windows = window_names(given["window"]) if "window" in given else [preset["window"]] if preset else []
        is_picture = given.get("encoding") in ("jpeg", "png")
        if preset and windows and given.get("dtype") != "uint8" and not is_picture and not given.get("encoder"):
            preset["center"] = "0.25"
        if preset and len(windows) <= 1 and not given.get("neighbors"):
            preset["channels"] = 3
        is_ct = {name.upper() for name in given.get("modality", ())} <= {"CT"}
        preset |= cls.implied_dtype(given, windows, keeps_hounsfield=is_ct and not preset)
        if given.get("encoder") and given.get("annotations") and given.get("roi", "mask") in ("mask", "inside"):
            preset["store"] = (EMBEDDING, MASK)
        return super().implied(given) | cls.encoder_size(given, "size") | preset

    def check(self) -> None:
        super().check()
        self._check_selection()
        self.check_for_job(self.modalities(), self.shares(), self.encoder)

    def modalities(self) -> tuple[str, ...]:
        return tuple(name.upper() for name in self.modality)

    def filters(self) -> tuple["Condition", ...]:
        if not self.series_filter:
            return ()
        from imaging_io.dicom.conditions import Condition

        return tuple(map(Condition.parse, self.series_filter))

    def _check_selection(self) -> None:
        if not self.modality:
            raise UsageError("--modality needs at least one, such as CT.")
        if named := [name for name in self.modalities() if name in _MODALITY_CODES]:
            raise UsageError(f"--modality takes DICOM's codes: {_MODALITY_CODES[named[0]]} for {named[0]}.")
        if self.assume_rescale and (len(self.assume_rescale) != 2 or not self.assume_rescale[0]):
            raise UsageError("--assume_rescale takes SLOPE,INTERCEPT, as in 1,-1024, with a slope other than 0.")
        if self.patient_regex:
            raise UsageError("--patient_regex is for slides. A DICOM file's patient is its PatientID; see --group_by.")
        for keyword in self.tags:
            _check_keyword(keyword, "--tags")
        for condition in self.filters():
            _check_keyword(condition.keyword, "--series_filter")
            condition.check()


def _check_keyword(keyword: str, flag: str) -> None:
    from imaging_io.dicom.keywords import TAGS, tag_feature

    if keyword not in TAGS:
        raise UsageError(f"{flag}: {keyword!r} is not a DICOM keyword.{suggestion(keyword, TAGS)}")
    if tag_feature(keyword) is None:
        raise UsageError(
            f"{flag}: {keyword} holds a sequence or binary data. Name a keyword that holds text or numbers."
        )
