"""The settings of the slide job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from imaging_io.dataset.manifest import EMBEDDING, MASK
from imaging_io.errors import UsageError
from transforms.cohort.settings import CohortSettings
from transforms.core.job_settings import ScanSettings
from transforms.core.settings import setting
from transforms.embed.settings import EmbedSettings
from transforms.slides.region_settings import RegionSettings
from transforms.slides.stain_settings import StainSettings

MAX_TILE_SIZE = 4096  # one tile must fit in a batch

_TUPAC = {
    "sample_size": 256,
    "tile_size": 1024,
    "tissue_filter": "edges",
    "tissue_threshold": 0.9,
    "stain": "macenko",
    "stain_fit": "sample",
    "stain_target": "tupac",
    "macenko_alpha": 1,
    "macenko_beta": 0.15,
    "light_intensity": 255,
    "encoding": "png",
}
_TUPAC_LABELS = {"label_key": "row_number", "label_columns": "tumor_score,molecular_score"}


@dataclass(frozen=True, kw_only=True)
class SlideSettings(EmbedSettings, RegionSettings, StainSettings, CohortSettings, ScanSettings):
    kind: ClassVar[str] = "slides"

    encoding: Literal["jpeg", "png", "raw", "vector"] = setting(
        "jpeg", help="how pixels are stored; jpeg is quality 95, raw is array bytes, vector a flat list in Parquet"
    )
    preset: Literal["tupac"] | None = setting(None, help="the classic TUPAC16 recipe; a flag that you give beats it")
    mpp: float | None = setting(None, help="target microns per pixel (default: 0.5)", above=0, maximum=1000)
    magnification: float | None = setting(
        None, help="target magnification, by the slide's objective power, instead of --mpp", above=0, maximum=200
    )
    mpp_tolerance: float = setting(
        0.02, help="use stored pixels as they are when within this share of the target", minimum=0, maximum=0.5
    )
    assume_mpp: float | None = setting(
        None,
        help="level-0 microns per pixel where the file states no plausible resolution or objective power",
        scope="remedy",
        above=0,
        maximum=1000,
    )
    sample_size: int = setting(256, help="side of an output sample", minimum=16, maximum=MAX_TILE_SIZE)
    tile_size: int = setting(
        0,
        help="side of the square that the tissue filter judges: a multiple of the sample size, which is its default",
        minimum=16,
        maximum=MAX_TILE_SIZE,
    )
    overlap: int = setting(0, help="pixels that neighbouring tiles share", minimum=0)
    tissue_filter: Literal["mask", "edges", "none"] = setting(
        "mask", help="judge tiles by a mask from a small level, by the classic edge and density checks, or keep all"
    )
    tissue_threshold: float = setting(0.5, help="least share of tissue in a tile", minimum=0, maximum=1)
    min_sharpness: float = setting(0.0, help="drop samples whose sharpness is below this", minimum=0)
    max_samples_per_slide: int | None = setting(None, help="take an even spread of at most this many", minimum=1)
    icc: bool = setting(False, help="convert to sRGB by the slide's ICC profile, where it has one")

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        values = super().implied(given)
        if given.get("encoder"):  # none was trained on normalised stains
            values |= cls.encoder_size(given, "sample_size") | {"stain": "none"}
            values |= {"store": (EMBEDDING, MASK)} if given.get("roi") == "mask" else {}
        values["tile_size"] = {**values, **given}.get("sample_size", cls.sample_size)
        if given.get("preset"):
            values |= _TUPAC | (_TUPAC_LABELS if given.get("labels_csv") else {})
        if given.get("mpp") is None and given.get("magnification") is None:
            values |= {"magnification": 20} if given.get("preset") else {"mpp": 0.5}
        return values

    def check(self) -> None:
        super().check()
        if (self.mpp is None) == (self.magnification is None):
            raise UsageError("Give either --mpp or --magnification, and not both.")
        if self.tile_size % self.sample_size:
            raise UsageError(f"--tile_size={self.tile_size} must be a multiple of --sample_size={self.sample_size}.")
        if self.sample_at == "objects" and (self.overlap or self.tile_size != self.sample_size):
            raise UsageError(
                f"--sample_at=objects lays no grid. Give it --tile_size={self.sample_size} and no --overlap."
            )
        if self.overlap >= self.tile_size:
            raise UsageError(f"--overlap={self.overlap} must be less than the tile size, {self.tile_size}.")
