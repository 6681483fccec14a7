"""The settings of the DICOM job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from imaging_io.errors import UsageError
from transforms.cohort.settings import CohortSettings
from transforms.core.settings import setting, suggestion
from transforms.core.split_names import TRAIN
from transforms.embed.settings import EmbedSettings
from transforms.volumes.settings import WINDOWS, VolumeSettings, parse_number, window_names

_MODALITY_CODES = {"MRI": "MR", "PET": "PT", "SPECT": "NM", "XRAY": "DX,CR", "X-RAY": "DX,CR"}
_RSNA = {"size": "224", "interpolation": "linear", "aspect": "stretch", "floor": -1000, "window": "-1000:400"}


def _split_filters(text: str) -> list[str]:
    return re.split(r",\s*(?=[A-Za-z]\w+:)", text)  # a pattern may have commas of its own


@dataclass(frozen=True, kw_only=True)
class DicomSettings(EmbedSettings, CohortSettings, VolumeSettings):
    kind: ClassVar[str] = "dicom"

    preset: Literal["rsna"] | None = setting(
        None, help="the RSNA pulmonary-embolism recipe: 224 x 224 x 3 float32 in [-0.25, 0.75], with `label`"
    )
    modality: tuple[str, ...] = setting(("CT",), help="which to take; others are skipped", scope="remedy")
    series_filter: tuple[str, ...] = setting(
        (),
        help="take only files in which each KEYWORD:REGEX is found, as in ImageType:ORIGINAL",
        scope="remedy",
        split=_split_filters,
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
        other_modality = {name.upper() for name in given.get("modality", ())} - {"CT"}
        if windows and is_picture:
            preset["dtype"] = "uint8"
        elif preset or windows or other_modality or parse_number(given.get("center", "0")) != 0:
            preset["dtype"] = "float32"
        return super().implied(given) | cls.encoder_size(given, "size") | preset

    def check(self) -> None:
        super().check()
        self._check_selection()
        if self.encoder:
            self._check_for_encoder()
        if self.fixed_center() is None and TRAIN not in self.shares():
            raise UsageError("--center=mean goes by the split named train, but --splits has none.")

    def modalities(self) -> tuple[str, ...]:
        return tuple(name.upper() for name in self.modality)

    def filters(self) -> tuple[tuple[str, str], ...]:
        """--series_filter as (keyword, pattern)."""
        return tuple(
            (keyword.strip(), pattern) for keyword, _, pattern in (f.partition(":") for f in self.series_filter)
        )

    def _check_for_encoder(self) -> None:
        if not self.windows() or self.fixed_center() != 0:
            raise UsageError("--encoder scales its own input, so it needs a --window, such as lung, and no --center.")
        if self.unit == "volume" or self.channel_count() not in (1, 3):
            raise UsageError("--encoder takes slices of one or three channels. Change --unit, --window or --neighbors.")

    def _check_selection(self) -> None:
        if not self.modality:
            raise UsageError("--modality needs at least one, such as CT.")
        if named := [name for name in self.modalities() if name in _MODALITY_CODES]:
            raise UsageError(f"--modality takes DICOM's codes: {_MODALITY_CODES[named[0]]} for {named[0]}.")
        others = sorted(set(self.modalities()) - {"CT"})
        if others and (named := [name for name in window_names(self.window) if name in WINDOWS]):
            raise UsageError(f"--window={named[0]} is in HU, which {others[0]} lacks. Use header or LOW:HIGH.")
        if self.assume_rescale and (len(self.assume_rescale) != 2 or not self.assume_rescale[0]):
            raise UsageError("--assume_rescale takes SLOPE,INTERCEPT, as in 1,-1024, with a slope other than 0.")
        if self.patient_regex:
            raise UsageError("--patient_regex is for slides. A DICOM file's patient is its PatientID; see --group_by.")
        for keyword in self.tags:
            _check_keyword(keyword, "--tags")
        for keyword, pattern in self.filters():
            if not pattern:
                raise UsageError(f"--series_filter takes KEYWORD:REGEX, as in ImageType:ORIGINAL, not {keyword!r}.")
            _check_keyword(keyword, "--series_filter")
            try:
                re.compile(pattern)
            except re.error as error:
                raise UsageError(f"--series_filter: {pattern!r} is not a regular expression: {error}.") from None


def _check_keyword(keyword: str, flag: str) -> None:
    from imaging_io.dicom.keywords import TAGS, tag_feature

    if keyword not in TAGS:
        raise UsageError(f"{flag}: {keyword!r} is not a DICOM keyword.{suggestion(keyword, TAGS)}")
    if tag_feature(keyword) is None:
        raise UsageError(
            f"{flag}: {keyword} holds a sequence or binary data. Name a keyword that holds text or numbers."
        )
