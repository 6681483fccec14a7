"""The settings that shape slices and volumes, whatever their reader."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from imaging_io.errors import UsageError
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
_MAX_CHANNELS = 128
_MAX_PATCH_VOXELS = 512**3
_MAX_VALUE = 1e15  # of a floor, a window's end or a centre; sums of these fit a float32
_WINDOW_NAMES = ", ".join(f"{name} ({low}:{high})" for name, (low, high) in WINDOWS.items())


@dataclass(frozen=True, kw_only=True)
class VolumeSettings(ScanSettings):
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
    patch_size: str | None = setting(None, help="cut each resized volume into patches of this side, or of DxHxW")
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
    max_missing: int = setting(
        2, help="the most missing slices in a row that a volume or --neighbors may bridge", minimum=0, scope="remedy"
    )

    @staticmethod
    def implied_dtype(given: Mapping[str, Any], windows: Sequence[str], keeps_hounsfield: bool) -> dict[str, str]:
        if windows and given.get("encoding") in ("jpeg", "png"):
            return {"dtype": "uint8"}
        is_whole = keeps_hounsfield and not windows and parse_number(given.get("center", "0")) == 0
        return {} if is_whole else {"dtype": "float32"}

    def check(self) -> None:
        super().check()
        self._check_geometry()
        self._check_values()
        if self.encoding in ("jpeg", "png"):
            from imaging_io.dataset.encodings import check_encoding

            if not self.windows():
                raise UsageError(
                    f"--encoding={self.encoding} holds 8 bits, so it needs --window. Or use --encoding=raw."
                )
            depth = (None,) if self.unit == "volume" else ()
            check_encoding(self.encoding, self.dtype, (*depth, None, None, self.channel_count()))

    def check_for_job(self, modalities: Collection[str], splits: Collection[str], encoder: str | None) -> None:
        """Raises UsageError where these settings do not go with a job's others."""
        others = sorted(set(modalities) - {"CT"})
        if others and (named := [name for name in window_names(self.window) if name in WINDOWS]):
            raise UsageError(f"--window={named[0]} is in HU, which {others[0]} lacks. Use header or LOW:HIGH.")
        if encoder and (not self.windows() or self.fixed_center() != 0):
            raise UsageError("--encoder scales its own input, so it needs a --window, such as lung, and no --center.")
        if encoder and (self.unit == "volume" or self.channel_count() not in (1, 3)):
            raise UsageError("--encoder takes slices of one or three channels. Change --unit, --window or --neighbors.")
        if self.fixed_center() is None and TRAIN not in splits:
            raise UsageError("--center=mean goes by the split named train, but --splits has none.")

    def patch_shape(self) -> tuple[int, int, int] | None:
        """--patch_size as (depth, height, width)."""
        if (self.patch_size or "none").lower() == "none":
            return None
        text = str(self.patch_size).lower().replace(" ", "")
        found = re.fullmatch(r"([0-9]{1,9})(?:x([0-9]{1,9})x([0-9]{1,9}))?", text)
        depth, height, width = (int(side or found[1]) for side in found.groups()) if found else (0, 0, 0)
        if not 0 < depth * height * width <= _MAX_PATCH_VOXELS:
            raise UsageError(
                f"--patch_size must be a side or DxHxW, of 1 to {_MAX_PATCH_VOXELS:,} voxels, not {self.patch_size!r}."
            )
        return depth, height, width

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
        return [_window(name) for name in window_names(self.window)]

    def fixed_center(self) -> float | None:
        """--center, or None for the mean."""
        return parse_number(self.center)

    def channel_count(self) -> int:
        return (2 * self.neighbors + 1) * max(len(window_names(self.window)), 1) * self.channels

    def _check_geometry(self) -> None:
        self.shape()
        axes = "z,y,x" if self.unit == "volume" else "y,x"
        if len(self.spacing) not in (0, 1, len(axes.split(","))):
            raise UsageError(f"With --unit={self.unit}, --spacing takes one number or {axes}, not {len(self.spacing)}.")
        if self.patch_shape() and self.unit != "volume":
            raise UsageError("--patch_size cuts volumes. Add --unit=volume.")
        if self.patch_shape() and getattr(self, "roi", "") in ("label", "outside"):
            raise UsageError("--patch_size goes with --roi=mask or inside. To store no mask, add --store=image.")
        if self.neighbors and self.unit == "volume":
            raise UsageError("--neighbors is for --unit=slice; a volume has all its slices already.")

    def _check_values(self) -> None:
        windows, center = self.windows(), self.fixed_center()
        if center is None and self.center.lower() != "mean":
            raise UsageError(f"--center must be mean, or a number within +/-{_MAX_VALUE:g}, not {self.center!r}.")
        if self.channels > 1 and self.channel_count() != self.channels:
            raise UsageError("--channels repeats one channel, so it cannot go with --neighbors or several windows.")
        if self.channel_count() > _MAX_CHANNELS:
            raise UsageError(f"--neighbors and --window give {self.channel_count()} channels, past {_MAX_CHANNELS}.")
        if self.dtype == "int16" and windows:
            raise UsageError("--dtype=int16 cannot hold a window's values, from 0 to 1. Use float32, float16 or uint8.")
        if self.dtype == "uint8" and (not windows or center != 0):
            raise UsageError("--dtype=uint8 spans a window's 0 to 1, so it needs --window and no --center.")


def parse_number(text: str) -> float | None:
    try:
        return float(text) if abs(float(text)) <= _MAX_VALUE else None
    except ValueError:
        return None


def window_names(given: tuple[str, ...]) -> list[str]:
    return [name.lower() for name in given if name.lower() != "none"]


def _window(name: str) -> tuple[float, float] | None:
    if name == "header" or name in WINDOWS:
        return WINDOWS.get(name)
    low, high = map(parse_number, name.partition(":")[::2])
    if low is None or high is None or low >= high:
        raise UsageError(
            f"--window takes LOW:HIGH with LOW below HIGH, header, or one of {', '.join(WINDOWS)}; not {name!r}."
            f"{suggestion(name, WINDOWS)}"
        )
    return low, high
