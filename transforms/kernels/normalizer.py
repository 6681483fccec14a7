"""Stain normalisation of NumPy images: the same fit and apply that the pipeline runs."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from imaging_io.errors import SourceError
from transforms.kernels import stain_fit
from transforms.kernels.classic_macenko import classic_macenko
from transforms.kernels.exposure import DensityMap
from transforms.kernels.glass import GREY_WEIGHTS, WHITE, Colour, find_glass
from transforms.kernels.reinhard import ColourStatistics, ReinhardMap, colour_statistics, typical_statistics
from transforms.kernels.stain_fit import TARGETS, StainFit
from transforms.kernels.stain_kind import other_stain

METHODS = ("macenko", "reinhard", "vahadane", "none")
_SLIDE_PIXELS, _SAMPLE_PIXELS = 40_000, 6_000
_GREY = np.array([GREY_WEIGHTS], np.float32)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to normalise. The fields mean what the flags of the slide job mean."""

    stain: str = "macenko"
    stain_fit: str = "slide"
    macenko_alpha: float = 1.0
    macenko_beta: float = 0.05
    light_intensity: float | None = None
    grayscale: bool = False

    def __post_init__(self) -> None:
        if self.stain not in METHODS or self.stain_fit not in ("slide", "sample"):
            raise ValueError(f"stain must be one of {', '.join(METHODS)}, and stain_fit slide or sample: {self}.")

    @property
    def floor(self) -> float:
        return self.macenko_beta * math.log(10)

    def white(self, glass: Colour) -> Colour:
        level = round(self.light_intensity or 0)
        return (level, level, level) if level else glass


class Appearance(NamedTuple):
    """All that any method needs to know of a slide or a target."""

    glass: Colour
    stains: StainFit
    colours: ColourStatistics

    def as_lists(self) -> list[Any]:
        return [self.glass, *([part.tolist() for part in group] for group in (self.stains, self.colours))]

    @classmethod
    def from_lists(cls, lists: list[Any]) -> Self:
        glass, stains, colours = lists
        return cls(tuple(glass), StainFit(*map(np.array, stains)), ColourStatistics(*map(np.array, colours)))


@dataclass(frozen=True, eq=False)
class Normalizer:
    """One slide's normalisation. Get one from `fit_normalizer`, or from a dataset with `from_json`."""

    recipe: Recipe
    target: Appearance | None = None  # None with stain=none
    source: Appearance | None = None

    def apply(self, image: np.ndarray) -> np.ndarray:
        """A new uint8 image of shape (height, width, 3), or (height, width, 1) in grayscale."""
        _check_image(image)
        if self.source and self.target:
            image = self._normalize(image, self.source, self.target)
        return cv2.transform(image, _GREY)[..., None] if self.recipe.grayscale else image

    @property
    def facts(self) -> dict[str, str | float]:
        """Columns for sources.csv."""
        if self.source is None:
            return {}
        haematoxylin, eosin = self.source.stains.strengths.round(3).tolist()
        return {"haematoxylin": haematoxylin, "eosin": eosin, "normalizer": self.to_json()}

    def to_json(self) -> str:
        parts = [part and part.as_lists() for part in (self.target, self.source)]
        return json.dumps({"recipe": asdict(self.recipe), "fits": parts}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        return cls(Recipe(**stored["recipe"]), *(part and Appearance.from_lists(part) for part in stored["fits"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)  # smaller than pickled arrays, and leaves the cache behind

    def _normalize(self, image: np.ndarray, source: Appearance, target: Appearance) -> np.ndarray:
        recipe, colour_map = self.recipe, self._slide_map
        if recipe.stain_fit == "sample" and self._is_classic:
            light = recipe.light_intensity or min(source.glass)
            classic = classic_macenko(image, target.stains, recipe.macenko_alpha, recipe.floor, light)
            if classic is not None:
                return classic
        elif recipe.stain_fit == "sample":
            found = stain_fit.sample_density([image], source.glass, _SAMPLE_PIXELS)
            if own := _measure(found, source.glass, recipe, target.stains):
                colour_map = _colour_map(recipe, own, target)
        return colour_map(image)

    @functools.cached_property
    def _slide_map(self) -> Callable[[np.ndarray], np.ndarray]:
        assert self.source and self.target
        return _colour_map(self.recipe, self.source, self.target)

    @functools.cached_property
    def _is_classic(self) -> bool:
        assert self.target
        return self.recipe.stain == "macenko" and np.array_equal(self.target.stains.vectors, TARGETS["tupac"].vectors)


def fit_target(target: str | np.ndarray, recipe: Recipe) -> Appearance:
    """The appearance of `standard`, of `tupac`, or of an RGB image of H&E tissue."""
    if isinstance(target, str):
        if target not in TARGETS:
            raise ValueError(f"The target must be an RGB array or one of {', '.join(TARGETS)}, not {target!r}.")
        return Appearance(recipe.white(WHITE), TARGETS[target], _rounded(typical_statistics(TARGETS[target])))
    _check_image(target)
    appearance = _measure_slide([target], find_glass(target), recipe, TARGETS["standard"])
    if appearance is None:
        raise SourceError("no_tissue", "It shows no stained tissue.")
    return appearance._replace(glass=recipe.white(WHITE))


def fit_normalizer(
    samples: Sequence[np.ndarray],
    glass: Colour | None = None,
    recipe: Recipe | None = None,
    target: str | np.ndarray | Appearance = "standard",
) -> Normalizer:
    """Fits RGB samples of one slide. Raises SourceError if they are not H&E.

    `glass` is the slide's background, by default as found in the first sample.
    """
    recipe = recipe or Recipe()
    if recipe.stain == "none":
        return Normalizer(recipe)
    for sample in samples:
        _check_image(sample)
    target = target if isinstance(target, Appearance) else fit_target(target, recipe)
    glass = glass or (find_glass(samples[0]) if len(samples) else WHITE)
    # With no tissue to go by, colours stay as they are, but for the glass's own tint.
    source = _measure_slide(samples, glass, recipe, target.stains) or target._replace(glass=recipe.white(glass))
    return Normalizer(recipe, target, source)


def check_he(samples: Sequence[np.ndarray], glass: Colour) -> None:
    """Raises SourceError if these RGB samples of one slide have some other stain."""
    if evidence := other_stain(samples, glass):
        remedy = "Use --not_he=keep or --stain=none to keep its colours, or --not_he=skip to leave it out."
        raise SourceError("not_he", f"This does not look like H&E: {evidence}. {remedy}")


def _measure_slide(samples: Sequence[np.ndarray], glass: Colour, recipe: Recipe, target: StainFit) -> Appearance | None:
    check_he(samples, glass)
    if not len(samples):
        return None
    white = recipe.white(glass)
    return _measure(stain_fit.sample_density(samples, white, _SLIDE_PIXELS), white, recipe, target)


def _measure(found: np.ndarray, glass: Colour, recipe: Recipe, target: StainFit) -> Appearance | None:
    tissue = stain_fit.tissue_density(found)
    if tissue is None:
        return None
    stains = stain_fit.fit_stains(tissue, target, recipe.macenko_alpha, recipe.floor, recipe.stain)
    return Appearance(glass, _rounded(stains), _rounded(colour_statistics(tissue)))


def _rounded(arrays: Any) -> Any:
    """Keeps the JSON short."""
    return type(arrays)(*(array.astype(np.float64).round(4) for array in arrays))


def _colour_map(recipe: Recipe, source: Appearance, target: Appearance) -> Callable[[np.ndarray], np.ndarray]:
    """From an RGB image to the normalised one."""
    white = np.array(target.glass, np.float64)
    if recipe.stain == "reinhard":
        # Tissue with no haematoxylin must not be pulled to the colour of tissue that has it.
        share = source.stains.seen[0]
        wanted = (share * aim + (1 - share) * own for aim, own in zip(target.colours, source.colours, strict=True))
        return ReinhardMap(source.colours, ColourStatistics(*wanted), source.glass, white)
    return DensityMap(stain_fit.density_map(source.stains, target.stains), source.glass, white)


def _check_image(image: np.ndarray) -> None:
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise ValueError(f"Stain normalisation takes uint8 RGB images, not {image.dtype} of shape {image.shape}.")
