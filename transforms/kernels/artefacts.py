"""Tells pen ink, coverslip edges and dirt from tissue, by colour, texture and shape.

Both haematoxylin and eosin absorb green most, so ratios of optical density single out what is neither, however
strong or faded it is. A picture's stated resolution is often a guess, so lengths are in pixels of a small view, where
a mark may as well be a nucleus as a pen's dot. Densities are natural logarithms against the slide's glass.
"""

import cv2
import numpy as np

from transforms.kernels import masks
from transforms.kernels.glass import Colour, density
from transforms.kernels.stain_vectors import percentile

_VIEW_PIXELS = 150_000
_MOST_SHRINKING = 4  # keeps a fine pen a few pixels wide on the largest slides
_MARKED = 0.08  # the density of the faintest mark that is judged
_ROUGH = 1.5  # grey levels: tissue of any stain has more texture than this, and ink on glass has less
_HALO = 2  # pixels of the view, as are the next three
_LONG = 30
_BROAD = 7  # half the width of a dot that no nucleus matches
_REACH = 40

_Excess = list[np.ndarray]  # in red, green and blue


class _View:
    """An overview at the working size."""

    def __init__(self, overview: np.ndarray, glass: Colour) -> None:
        factor = max(1, min(round((overview.size / 3 / _VIEW_PIXELS) ** 0.5), _MOST_SHRINKING))
        image = masks.shrunk(overview, factor)
        median = cv2.medianBlur(image, 3)  # keeps edges and slopes, so only true texture is left over
        self.grain = cv2.absdiff(image, median)
        self.rough = cv2.blur(cv2.extractChannel(self.grain, 1).astype(np.float32), (5, 5)) > _ROUGH
        self.red, self.green, self.blue = cv2.split(density(median, glass))
        self.most = np.maximum(np.maximum(self.red, self.green), self.blue)
        self.least = np.minimum(np.minimum(self.red, self.green), self.blue)
        self.marked = self.most > _MARKED

    def excess(self, tissue: np.ndarray) -> _Excess:
        """Density beyond the usual tissue's. Ink is a filter, so where it lies on tissue this is its own colour."""
        return [channel - _usual(channel, tissue) for channel in (self.red, self.green, self.blue)]


class _Pieces:
    """The connected pieces of a mask, less its specks. Each measure has a value for each piece."""

    def __init__(self, mask: np.ndarray) -> None:
        self._mask = masks.wide_parts(mask, 1)
        self._where = np.flatnonzero(self._mask)
        count, labels = masks.pieces(self._mask)
        self._piece = labels.take(self._where)
        self.area = np.bincount(self._piece, minlength=count).clip(1)
        depth = cv2.distanceTransform(self._mask.view(np.uint8), cv2.DIST_L2, 3)
        self.half_width = np.ones(count, np.float32)
        np.maximum.at(self.half_width, self._piece, depth.take(self._where).clip(0, max(mask.shape)))
        self.long = (self.area > 2 * _LONG * self.half_width) & (self.area > 9 * self.half_width**2)  # a disc has 3.14
        self.broad = self.half_width > _BROAD
        # Near 1 for a band of one width with smooth sides, 0.5 for a disc, and less for what is ragged.
        self.evenness = 1 / (self.mean(depth < 1.2) * self.half_width).clip(1e-3)
        slenderness = self.area / self.half_width**2
        self.line = (self.evenness > 0.65) & (slenderness > 25) & (self.area > 4 * _LONG * self.half_width)
        self.disc = self.broad & (self.evenness > 0.45) & (abs(slenderness - np.pi) < 1.2)

    def __bool__(self) -> bool:
        return len(self._where) > 0

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._piece, values.take(self._where), len(self.area)) / self.area

    def grain(self, view: _View, tissue: np.ndarray) -> list[np.ndarray]:
        """The texture in each channel, as a share of the tissue's."""
        usual = cv2.mean(view.grain, tissue.view(np.uint8))
        return [self.mean(view.grain[..., channel]) / max(_ROUGH, usual[channel]) for channel in range(3)]

    def mask(self, chosen: np.ndarray) -> np.ndarray:
        mask = np.zeros_like(self._mask)
        mask.put(self._where, chosen[self._piece])
        return mask


def find_artefacts(overview: np.ndarray, glass: Colour) -> tuple[dict[str, np.ndarray], bool]:
    """Masks of ink, edge and dust that do not overlap, and whether the tissue has some other stain than H&E."""
    view = _View(overview, glass)
    grey = view.marked & (view.least > 0.75 * view.most)
    cold = view.marked & ~grey & (view.red > 1.15 * view.green + 0.02)  # green and blue
    purple = view.marked & ~grey & (view.green > 1.1 * np.maximum(view.red, view.blue))
    other_stain = _has_other_stain(view, purple)
    if other_stain:
        # Any colour may be tissue here, so only what is flat or thin can go.
        tissue = masks.grow(masks.wide_parts(view.marked & view.rough, 1), 3)
        cold, grey = cold & ~tissue, grey & ~tissue
        pen = masks.wide_parts(cold | (grey & (view.least > 0.5)), 2)
    else:
        tissue = purple & view.rough
        excess = view.excess(tissue)
        pen = _dark_ink(view, cold, grey, tissue, excess) | _red_ink(view, tissue, excess)
        pen |= _violet_ink(view, tissue, excess)
    ink = masks.grow(pen, _HALO)
    # A dark line is a coverslip's edge if it is finer than a pen.
    broad = masks.grow(masks.wide_parts(pen, 6), 8)
    edge = _long_pieces(grey & ~(ink & broad), 2 * _LONG)
    edge = masks.grow(edge, 1) | (masks.grow(edge, 2 * _HALO) & ink & ~broad)
    found = {"ink": ink & ~edge, "edge": edge, "dust": (grey | cold) & ~ink & ~edge}
    return {name: masks.resized(mask, overview.shape) for name, mask in found.items()}, other_stain


def _has_other_stain(view: _View, purple: np.ndarray) -> bool:
    """Whether much of what has the texture of tissue is neither pink nor purple, nor as dark as ink."""
    textured = view.marked & view.rough
    foreign = masks.wide_parts(textured & ~purple & (view.most > 0.15) & (view.most < 1.5), 2)
    more_than_dirt = min(200, foreign.size // 8)
    return bool(np.count_nonzero(foreign) > max(0.5 * np.count_nonzero(textured & purple), more_than_dirt))


def _dark_ink(view: _View, cold: np.ndarray, grey: np.ndarray, tissue: np.ndarray, excess: _Excess) -> np.ndarray:
    """Green, blue and black. The more a colour is like that of nuclei, the more its mark must look like a pen's."""
    red, green, blue = excess
    # The densest nuclei still pass blue light, but black dims all three colours.
    dimmed = (np.minimum(red, blue) > 0.25) & (view.least > 0.56 * view.most)
    black = (dimmed & (blue > 0.7 * green) & (red > 0.6 * green)) | (grey & (view.least > 0.5))
    # Blue ink over pink tissue has the hue of haematoxylin.
    bluer = (red > 0.3) & (red > np.minimum(1.1 * green, 0.8 * green + 0.2)) & (view.red > 0.75 * view.green)
    navy = bluer & (view.red > 1.2) & ((view.red > 1.03 * view.green) | (view.red > 2.2))
    ink = masks.wide_parts(cold & (view.red > 1.4 * view.green + 0.15), 1)
    if dark := _Pieces(black | navy | (cold & (view.red > 0.25))):
        ink |= dark.mask(dark.long | dark.broad)
        ink |= masks.wide_parts(black, 1) & masks.grow(ink, _REACH)  # where the pen skipped
    if bluish := _Pieces(bluer):
        # A lymphoid follicle is a disc too, but more purple, or grainy, or too dark to show its grain.
        depth = bluish.mean(view.red)
        dot = bluish.disc & (depth > 0.88 * bluish.mean(view.green)) & (depth < 1.3)
        ink |= bluish.mask(bluish.line | (dot & (bluish.grain(view, tissue)[0] < 0.6)))
    return _spread(ink, dimmed | bluer | black | cold)


def _red_ink(view: _View, tissue: np.ndarray, excess: _Excess) -> np.ndarray:
    """Strokes and dots that are smoother than the tissue, and flat marks on bare glass. Blood is grainy or ragged."""
    red, green, blue = excess
    reddish = (np.minimum(green, blue) > 0.2) & (red < 0.4 * green) & (blue > 0.6 * green)
    reddish &= view.blue > 0.55 * view.green
    pure = (view.green > 0.25) & (view.red < 0.25 * view.green) & (view.blue > 0.64 * view.green)
    reddish |= pure & (~view.rough | (blue - red > 0.35))  # on glass, or pale and covering
    if not (marks := _Pieces(reddish)):
        return np.zeros_like(reddish)
    # Red ink dims the tissue's texture, in green light and in blue.
    red_grain, grain, blue_grain = marks.grain(view, tissue)
    beyond_deep_eosin = marks.mean(view.blue) > 0.64 * marks.mean(view.green)
    scarlet = beyond_deep_eosin & (marks.mean(blue - np.minimum(red, 0)) > 0.5)
    stroke = marks.long & (grain < np.where(marks.evenness > 0.55, 0.9, 0.6))
    dot = marks.broad & (np.maximum(grain, blue_grain) < np.where(marks.disc, 0.43, 0.3))
    on_glass = (marks.mean(masks.grow(~view.marked, 4)) > 0.05) & (marks.mean(view.grain[..., 0]) < _ROUGH)
    flat = on_glass & (marks.long | marks.broad) & (grain < 1)
    # Only ink that hides the tissue can be brighter than it in red light. Blood is so, and keeps its grain.
    could_be_ink = (marks.mean(red) > -0.2) | (red_grain < 0.6)
    pen = marks.mask((could_be_ink & ((scarlet & (stroke | dot)) | marks.line)) | flat)
    if not pen.any():
        return pen
    # Other inks cut a stroke into short pieces, and darken it where they cross.
    pen |= marks.mask(scarlet | on_glass) & masks.grow(pen, 3 * _REACH)
    return _spread(pen, reddish | ((blue > 0.3) & (blue > 0.65 * green) & (red < 0.6 * green)))


def _violet_ink(view: _View, tissue: np.ndarray, excess: _Excess) -> np.ndarray:
    """Strokes on bare glass. On tissue, violet ink cannot be told from crowded nuclei, which have its hue."""
    violet = (view.green > 0.4) & (view.red > 0.4 * view.green) & (view.blue < 0.42 * view.green)
    flat = violet & (view.blue < 0.9 * view.red) & (cv2.extractChannel(view.grain, 0) <= 1)
    if np.count_nonzero(flat) < 4 * _LONG or not (marks := _Pieces(masks.close_gaps(flat, 1) & violet)):
        return np.zeros_like(violet)
    on_glass = marks.mean(masks.grow(~view.marked, 6)) > 0.05
    is_smooth = marks.grain(view, tissue)[0] < 0.25
    pen = marks.mask(on_glass & is_smooth & marks.long & (marks.evenness > 0.55))
    return _spread(pen, violet & (excess[1] > 0.4)) if pen.any() else pen


def _spread(ink: np.ndarray, likely: np.ndarray) -> np.ndarray:
    """Follows sure ink into the fainter parts of its stroke, for a short way."""
    if not ink.any():
        return ink
    return masks.touching(ink | (masks.wide_parts(likely, 1) & masks.grow(ink, _REACH)), ink)


def _usual(values: np.ndarray, where: np.ndarray) -> float:
    chosen = values[::5, ::5][where[::5, ::5]]
    return percentile(chosen, 50) if len(chosen) else 0.0


def _long_pieces(mask: np.ndarray, length: int) -> np.ndarray:
    """The pieces that reach this far, or half across a small frame."""
    outlines = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    length = min(length, max(mask.shape) // 2)
    seeds = np.zeros_like(mask)
    for outline in outlines:
        if max(cv2.boundingRect(outline)[2:]) >= length:
            seeds[outline[0, 0, 1], outline[0, 0, 0]] = True
    return masks.touching(mask, seeds)
