"""The settings of the DICOM job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from imaging_io.errors import UsageError
from transforms.cohort.settings import CohortSettings
from transforms.core.job_settings import ScanSettings
from transforms.core.settings import setting, suggestion
from transforms.core.split_names import TRAIN

# From low to high, in HU.
WINDOWS = {
    "abdomen": (-150, 250),
    "bone": (-500, 1300),
    "brain": (0, 80),
    "liver": (-15, 135),
    "lung": (-1350, 150),
    "mediastinum": (-160, 240),
    "pe": (-250, 450),
    "soft_tissue": (-160, 240),
    "stroke": (20, 60),
    "subdural": (-20, 180),
}
MAX_OUTPUT_SIDE = 8192
_MODALITY_CODES = {"MRI": "MR", "PET": "PT", "SPECT": "NM", "XRAY": "DX,CR", "X-RAY": "DX,CR"}
_MAX_CHANNELS = 128
_MAX_VALUE = 1e15  # of a floor, a window's end or a centre; sums of these fit a float32
_RSNA = {"size": "224", "interpolation": "linear", "aspect": "stretch", "floor": -1000, "window": "-1000:400"}
_WINDOW_NAMES = ", ".join(f"{name} ({low}:{high})" for name, (low, high) in WINDOWS.items())


def _split_filters(text: str) -> list[str]:
    return re.split(r",\s*(?=[A-Za-z]\w+:)", text)  # a pattern may have commas of its own


@dataclass(frozen=True, kw_only=True)
class DicomSettings(CohortSettings, ScanSettings):
    kind: ClassVar[str] = "dicom"

    preset: Literal["rsna"] | None = setting(
        None, help="the RSNA pulmonary-embolism recipe: 224 x 224 x 3 float32 in [-0.25, 0.75], with `label`"
    )
    unit: Literal["slice", "volume"] = setting("slice", help="what a record is")
    orientation: Literal["standard", "native"] = setting(
        "standard",
        help="standard flips and turns images so that an axial slice has the patient's front at the top and left on "
        "the right, and slices run from foot to head; native keeps what is stored",
    )
    size: str = setting("native", help="output side, or HxW")
    aspect: Literal["keep", "stretch"] = setting(
        "keep", help="whether --size keeps true proportions and pads with air, or stretches the image"
    )
    interpolation: Literal["area", "linear", "cubic"] = setting("area", help="area is anti-aliased")
    spacing: tuple[float, ...] = setting(
        (),
        help="mm per pixel: one number, y,x for a slice or z,y,x for a volume; --size then crops or pads about the "
        "centre (default: native)",
        minimum=0.001,
        maximum=1000,
    )
    floor: float = setting(
        -1024.0,
        help="padding, and whatever lies below this many HU, becomes this",
        minimum=-_MAX_VALUE,
        maximum=_MAX_VALUE,
    )
    window: tuple[str, ...] = setting(
        (),
        help=f"scale to [0, 1], with a channel for each window: LOW:HIGH, header, or one of {_WINDOW_NAMES} "
        "(default: none, which leaves Hounsfield units)",
    )
    center: str = setting("0", help="subtract this after windowing: a number, or mean for the train split's mean")
    channels: int = setting(1, help="repeat one channel this many times", minimum=1, maximum=_MAX_CHANNELS)
    neighbors: int = setting(0, help="add this many slices on each side as channels", minimum=0, maximum=32)
    dtype: Literal["int16", "float32", "float16", "uint8"] = setting(
        "int16", help="int16 is whole HU, rounded; with --window, --center or another --modality it becomes float32"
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
    max_missing: int = setting(
        2, help="the most missing slices in a row that a volume or --neighbors may bridge", minimum=0, scope="remedy"
    )

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        preset: dict[str, Any] = dict(_RSNA, orientation="native") if given.get("preset") else {}
        windows = _windows(given["window"]) if "window" in given else [preset["window"]] if preset else []
        is_picture = given.get("encoding") in ("jpeg", "png")
        if preset and windows and given.get("dtype") != "uint8" and not is_picture:
            preset["center"] = "0.25"
        if preset and len(windows) <= 1 and not given.get("neighbors"):
            preset["channels"] = 3
        other_modality = {name.upper() for name in given.get("modality", ())} - {"CT"}
        if windows and is_picture:
            preset["dtype"] = "uint8"
        elif preset or windows or other_modality or _number(given.get("center", "0")) != 0:
            preset["dtype"] = "float32"
        return super().implied(given) | preset

    def check(self) -> None:
        super().check()
        self._check_geometry()
        self._check_values()
        self._check_selection()
        if self.encoding in ("jpeg", "png"):
            from imaging_io.dataset.encodings import check_encoding

            if not self.windows():
                raise UsageError(
                    f"--encoding={self.encoding} holds 8 bits, so it needs --window. Or use --encoding=raw."
                )
            depth = (None,) if self.unit == "volume" else ()
            check_encoding(self.encoding, self.dtype, (*depth, None, None, self.channel_count()))

    def shape(self) -> tuple[int, int] | None:
        """--size as (height, width)."""
        if self.size.lower() == "native":
            return None
        found = re.fullmatch(r"([0-9]{1,9})(?:x([0-9]{1,9}))?", self.size.lower().replace(" ", ""))
        sides = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 0 < min(sides) <= max(sides) <= MAX_OUTPUT_SIDE:
            raise UsageError(f"--size must be a side or HxW, from 1 to {MAX_OUTPUT_SIDE}, not {self.size!r}.")
        return sides

    def axis_spacing(self) -> tuple[float, ...] | None:
        """--spacing with a value for each axis."""
        return self.spacing * (3 if self.unit == "volume" else 2) if len(self.spacing) == 1 else self.spacing or None

    def windows(self) -> list[tuple[float, float] | None]:
        """--window as (low, high), with None for `header`."""
        return [_window(name) for name in _windows(self.window)]

    def fixed_center(self) -> float | None:
        """--center, or None for the mean."""
        return _number(self.center)

    def channel_count(self) -> int:
        return (2 * self.neighbors + 1) * max(len(_windows(self.window)), 1) * self.channels

    def modalities(self) -> tuple[str, ...]:
        return tuple(name.upper() for name in self.modality)

    def filters(self) -> tuple[tuple[str, str], ...]:
        """--series_filter as (keyword, pattern)."""
        return tuple(
            (keyword.strip(), pattern) for keyword, _, pattern in (f.partition(":") for f in self.series_filter)
        )

    def _check_geometry(self) -> None:
        self.shape()
        axes = "z,y,x" if self.unit == "volume" else "y,x"
        if len(self.spacing) not in (0, 1, len(axes.split(","))):
            raise UsageError(f"With --unit={self.unit}, --spacing takes one number or {axes}, not {len(self.spacing)}.")
        if self.neighbors and self.unit == "volume":
            raise UsageError("--neighbors is for --unit=slice; a volume has all its slices already.")

    def _check_values(self) -> None:
        windows, center = self.windows(), self.fixed_center()
        if center is None and self.center.lower() != "mean":
            raise UsageError(f"--center must be mean, or a number within +/-{_MAX_VALUE:g}, not {self.center!r}.")
        if center is None and TRAIN not in self.shares():
            raise UsageError("--center=mean goes by the split named train, but --splits has none.")
        if self.channels > 1 and self.channel_count() != self.channels:
            raise UsageError("--channels repeats one channel, so it cannot go with --neighbors or several windows.")
        if self.channel_count() > _MAX_CHANNELS:
            raise UsageError(f"--neighbors and --window give {self.channel_count()} channels, past {_MAX_CHANNELS}.")
        if self.dtype == "int16" and windows:
            raise UsageError("--dtype=int16 cannot hold a window's values, from 0 to 1. Use float32, float16 or uint8.")
        if self.dtype == "uint8" and (not windows or center != 0):
            raise UsageError("--dtype=uint8 spans a window's 0 to 1, so it needs --window and no --center.")

    def _check_selection(self) -> None:
        if not self.modality:
            raise UsageError("--modality needs at least one, such as CT.")
        if named := [name for name in self.modalities() if name in _MODALITY_CODES]:
            raise UsageError(f"--modality takes DICOM's codes: {_MODALITY_CODES[named[0]]} for {named[0]}.")
        others = sorted(set(self.modalities()) - {"CT"})
        if others and (named := [name for name in _windows(self.window) if name in WINDOWS]):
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


def _number(text: str) -> float | None:
    try:
        return float(text) if abs(float(text)) <= _MAX_VALUE else None
    except ValueError:
        return None


def _windows(given: tuple[str, ...]) -> list[str]:
    return [name.lower() for name in given if name.lower() != "none"]


def _window(name: str) -> tuple[float, float] | None:
    if name == "header" or name in WINDOWS:
        return WINDOWS.get(name)
    low, high = map(_number, name.partition(":")[::2])
    if low is None or high is None or low >= high:
        raise UsageError(
            f"--window takes LOW:HIGH with LOW below HIGH, header, or one of {', '.join(WINDOWS)}; not {name!r}."
            f"{suggestion(name, WINDOWS)}"
        )
    return low, high


def _check_keyword(keyword: str, flag: str) -> None:
    from imaging_io.dicom.keywords import TAGS, tag_feature

    if keyword not in TAGS:
        raise UsageError(f"{flag}: {keyword!r} is not a DICOM keyword.{suggestion(keyword, TAGS)}")
    if tag_feature(keyword) is None:
        raise UsageError(
            f"{flag}: {keyword} holds a sequence or binary data. Name a keyword that holds text or numbers."
        )
