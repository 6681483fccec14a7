"""Stain normalisation: measured while planning, applied to every sample."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from imaging_io import storage
from imaging_io.errors import SourceError, UsageError, blame_source
from imaging_io.storage.probes import crc32c
from transforms.core.batch import Batch
from transforms.core.chain import Chain, PixelStep
from transforms.core.settings import declarations
from transforms.kernels.glass import WHITE, Colour
from transforms.kernels.normalizer import Appearance, Normalizer, Recipe, check_he, fit_normalizer, fit_target
from transforms.kernels.stain_fit import TARGETS
from transforms.slides.stain_settings import StainSettings

MAX_TARGET_PIXELS = 50_000_000


def measure_stain(patches: Sequence[np.ndarray], glass: Colour, settings: StainSettings) -> tuple[Normalizer, bool]:
    """One slide's fit, and whether --not_he=keep has left it its own colours. Raises SourceError for not_he."""
    recipe = _recipe(settings)
    patches = [np.vstack(patches)] if patches else []  # one picture is quicker to sample than dozens
    try:
        if settings.stain != "none":
            return fit_normalizer(patches, glass, recipe, _target(settings.stain_target, recipe)), False
        if settings.checks_stain:
            check_he(patches, glass)
        return Normalizer(recipe), False
    except SourceError as error:  # fitting raises for no other reason than not_he
        if settings.not_he == "keep":
            return Normalizer(dataclasses.replace(recipe, stain="none")), True
        raise SourceError(error.reason, error.detail, "skipped" if settings.not_he == "skip" else "failed") from None


def check_stain_target(settings: StainSettings) -> None:
    """Raises UsageError for a target image that cannot be used."""
    if settings.stain != "none":
        _target(settings.stain_target, _recipe(settings))


def _recipe(settings: StainSettings) -> Recipe:
    return Recipe(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(Recipe)})


def _target(name: str, recipe: Recipe) -> Appearance:
    if name in TARGETS:
        return fit_target(name, recipe)
    info = storage.stat(name)
    if info is None:
        raise UsageError(f"--stain_target must be {', '.join(TARGETS)} or an image, but there is no file {name}.")
    try:
        return _fit_target_file(info, recipe)
    except SourceError as error:
        cause = "It does not look like H&E." if error.reason == "not_he" else error.detail
        raise UsageError(f"--stain_target={name} cannot be used. {cause} Give a picture of H&E tissue.") from error


@functools.lru_cache(maxsize=4)
def _fit_target_file(info: storage.FileInfo, recipe: Recipe) -> Appearance:
    from PIL import Image, UnidentifiedImageError

    with blame_source("unreadable", "It must be a whole PNG, JPEG or TIFF file."), storage.open_read(info.path) as file:
        try:
            picture = Image.open(file)
        except UnidentifiedImageError:
            raise ValueError("It is not an image") from None
        if picture.width * picture.height > MAX_TARGET_PIXELS:
            raise SourceError("too_large", f"It has over {MAX_TARGET_PIXELS // 10**6} million pixels.")
        on_glass = Image.alpha_composite(Image.new("RGBA", picture.size, WHITE), picture.convert("RGBA"))
    return fit_target(np.asarray(on_glass.convert("RGB")), recipe)


class StainNormalize(PixelStep[StainSettings]):
    """Brings each sample to the target's colours, by the fit that was measured for its slide while planning."""

    needs = ("RGB",)
    gives = "normalised RGB"
    applies = tuple(name for name in declarations(StainSettings) if name != "not_he")  # which the reader applies

    @classmethod
    def asked_for(cls, settings: StainSettings) -> list[str]:
        if settings.stain == "none":
            return ["grayscale"] * settings.grayscale
        return super().asked_for(settings) + ["stain"] * ("stain" in settings.given)

    def recipe(self) -> dict[str, int]:
        target = self.settings.stain_target
        return {} if target in TARGETS else {"stain_target": crc32c(storage.read_bytes(target))}

    def check(self, chain: Chain) -> None:
        super().check(chain)
        for name in self.applies:
            chain.check_same(
                name, ("StainNormalize", self.settings), ("TileAndFilter, which fits it,", chain.run.settings)
            )

    @staticmethod
    def change(batch: Batch, _: StainSettings) -> Batch:
        return batch.map_images(batch.normalizer.apply) if batch.normalizer else batch
