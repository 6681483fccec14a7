"""The settings of stain normalisation."""

from dataclasses import dataclass
from typing import Literal

from transforms.core.settings import Settings, setting

NOT_HE = "not_he"  # the feature that marks records under --not_he=keep


@dataclass(frozen=True, kw_only=True)
class StainSettings(Settings):
    stain: Literal["macenko", "reinhard", "vahadane", "none"] = setting(
        "macenko", help="how to normalise H&E colours; none keeps the scanner's, and suits any stain"
    )
    stain_fit: Literal["slide", "sample"] = setting(
        "slide", help="measure the stains once for each slide, or on every sample (slower, and leaves seams)"
    )
    stain_target: str = setting(
        "standard", help="the colours to normalise to: standard, tupac or an H&E image", path=("standard", "tupac")
    )
    not_he: Literal["fail", "skip", "keep"] = setting(
        "fail",
        help="what becomes of a slide that is not H&E; keep leaves its colours, and marks its records with not_he=1",
        scope="remedy",
    )
    macenko_alpha: float = setting(
        1.0, help="percentile of the colour angles that counts as a pure stain", minimum=0, maximum=49
    )
    macenko_beta: float = setting(
        0.05, help="pixels below this log10 optical density stay out of the fit", minimum=0, maximum=2
    )
    light_intensity: float | None = setting(
        None, help="the level of white (default: the colour of each slide's glass)", minimum=1, maximum=255
    )
    grayscale: bool = setting(False, help="store one channel, taken after normalising")

    @property
    def checks_stain(self) -> bool:
        """Whether slides are told to be H&E or not. With no normalising, any stain will do unless the user asks."""
        return self.stain != "none" or self.not_he != "fail"
