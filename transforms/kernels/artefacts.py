"""Tells pen ink, coverslip edges and dirt from tissue, by colour, texture and shape.

Both haematoxylin and eosin absorb green most, so ratios of optical density single out what is neither, however
strong or faded it is. Lengths are in microns, and densities are natural logarithms against the slide's glass.
"""

import cv2
import numpy as np

from transforms.kernels import masks
from transforms.kernels.glass import Colour, density

_WORKING_MPP = 16.0  # coarse enough that single nuclei and red cells average out
_MARKED = 0.08  # the density of the faintest mark that is judged
_INK_HALO = 32.0
_ROUGH = 1.5  # grey levels: tissue of any stain has more texture than this, and ink on glass has less


class _View:
    """An overview at the working resolution."""

    def __init__(self, overview: np.ndarray, mpp: float, glass: Colour) -> None:
        factor = max(1, min(round(_WORKING_MPP / mpp), min(overview.shape[:2]) // 64))
        size = max(1, overview.shape[1] // factor), max(1, overview.shape[0] // factor)
        whole = overview[: size[1] * factor, : size[0] * factor]  # whole multiples take OpenCV's fast path
        image = cv2.resize(whole, size, interpolation=cv2.INTER_AREA)
        self.mpp = mpp * factor
        self.red, self.green, self.blue = cv2.split(density(image, glass))
        self.most = np.maximum(np.maximum(self.red, self.green), self.blue)
        self.least = np.minimum(np.minimum(self.red, self.green), self.blue)
        self.marked = self.most > _MARKED
        self._image = image
        self.texture = self.texture_of(channel=1)

    def texture_of(self, channel: int) -> np.ndarray:
        """A median filter keeps edges and slopes, so only true texture is left over."""
        levels = cv2.extractChannel(self._image, channel)
        return cv2.blur(cv2.absdiff(levels, cv2.medianBlur(levels, 3)).astype(np.float32), (5, 5))

    def pixels(self, microns: float) -> int:
        return max(1, round(microns / self.mpp))


def find_artefacts(overview: np.ndarray, mpp: float, glass: Colour) -> tuple[dict[str, np.ndarray], bool]:
    """Masks of ink, edge and dust that do not overlap, and whether the tissue has some other stain than H&E."""
    view = _View(overview, mpp, glass)
    grey = view.marked & (view.least > 0.75 * view.most)
    cold = view.marked & ~grey & (view.red > 1.15 * view.green + 0.02)  # green and blue
    purple = view.marked & ~grey & (view.green > 1.1 * np.maximum(view.red, view.blue))
    rough = view.texture > _ROUGH
    other_stain = _has_other_stain(view, purple, rough)
    if other_stain:
        # Any colour may be tissue here, so only what is flat or thin can go.
        tissue = masks.grow(masks.wide_parts(view.marked & rough, view.pixels(16)), view.pixels(48))
        cold, grey = cold & ~tissue, grey & ~tissue
        pen = masks.wide_parts(cold | (grey & (view.least > 0.5)), view.pixels(32))
    else:
        tissue = purple & rough
        pen = _dark_ink(view, cold, grey, tissue) | _red_ink(view, tissue)
    ink = masks.grow(pen, view.pixels(_INK_HALO))
    # A dark line is a coverslip's edge if it is finer than a pen.
    broad = masks.grow(masks.wide_parts(pen, view.pixels(80)), view.pixels(128))
    edge = _long_pieces(grey & ~(ink & broad), view.pixels(1000))
    edge = masks.grow(edge, 1) | (masks.grow(edge, 2 * view.pixels(_INK_HALO)) & ink & ~broad)
    found = {"ink": ink & ~edge, "edge": edge, "dust": (grey | cold) & ~ink & ~edge}
    return {name: masks.resized(mask, overview.shape) for name, mask in found.items()}, other_stain


def _has_other_stain(view: _View, purple: np.ndarray, rough: np.ndarray) -> bool:
    """Whether much of what has the texture of tissue is neither pink nor purple, nor as dark as ink."""
    textured = view.marked & rough
    foreign = textured & ~purple & (view.most > 0.15) & (view.most < 1.5) & (view.texture > 1.5 * _ROUGH)
    foreign = masks.wide_parts(foreign, view.pixels(16))
    more_than_dirt = min(view.pixels(150) ** 2, foreign.size // 8)
    return bool(np.count_nonzero(foreign) > max(0.5 * np.count_nonzero(textured & purple), more_than_dirt))


def _dark_ink(view: _View, cold: np.ndarray, grey: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Green, blue and black. The densest nuclei still pass blue light, but black dims all three colours."""
    darker_than_tissue = 1.5 * _typical(view.least, tissue)
    opaque = (view.least > max(1.1, darker_than_tissue)) & (view.least > 0.61 * view.most)
    dimmed = (view.least > max(0.55, darker_than_tissue)) & (view.least > 0.56 * view.most)
    # Blue ink over pink tissue is navy: the hue of pure haematoxylin, but over whole stretches.
    blueness = view.red / np.maximum(view.green, _MARKED)
    bluer = (blueness > max(0.8, _typical(blueness, tissue) + 0.25)) & (view.red > 0.4)
    navy = bluer & (blueness > 1.03) & (view.red > 1.2)
    sure = masks.wide_parts(opaque | (grey & (view.least > 0.5)), view.pixels(32))
    sure |= masks.wide_parts(cold | navy, view.pixels(24))
    return _spread(view, sure, dimmed | bluer)


def _red_ink(view: _View, tissue: np.ndarray) -> np.ndarray:
    """Red that is more orange than this slide's eosin, and that lies as a pen leaves it and not as blood does."""
    orange = view.blue / np.maximum(view.green, _MARKED)
    eosin = _typical(orange, tissue)
    reddish = (view.green > 0.25) & (view.red < 0.42 * view.green)
    scarlet = reddish & (orange > max(0.68, eosin + 0.06))
    pure = reddish & (orange > 0.64) & (view.red < 0.15 * view.green) & (view.texture < 2 * _ROUGH)
    red = masks.wide_parts(scarlet | pure, view.pixels(40))
    pen = _pen_strokes(view, red, _typical(view.texture, tissue))
    if not pen.any():
        return pen
    pen = red & masks.grow(pen, view.pixels(3000))  # other inks cut a stroke into short pieces
    deep = (view.green > 1.4 * _typical(view.green, tissue)) & (view.red < 0.5 * view.green)
    return _spread(view, pen, deep & (orange > eosin))


def _pen_strokes(view: _View, red: np.ndarray, tissue_texture: float) -> np.ndarray:
    """The pieces that are long, broad and smoother than tissue, or flat and on bare glass. Blood is neither."""
    if not red.any():
        return red
    count, labels = masks.pieces(red)
    piece = labels[red]
    area = np.bincount(piece, minlength=count).clip(1)
    texture = np.bincount(piece, view.texture[red], count) / area
    half_width = np.zeros(count, np.float32)
    np.maximum.at(half_width, piece, cv2.distanceTransform(red.view(np.uint8), cv2.DIST_L2, 3)[red].clip(0, 1e4))
    on_glass = np.bincount(labels[masks.grow(~view.marked, view.pixels(48) + 1)], minlength=count) > 0.05 * area
    cut_off = np.bincount(np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]), minlength=count) > 0
    stroke = (half_width * view.mpp > 60) & (cut_off | (area > 9 * half_width**2))  # a disc has 3.14
    smooth = texture < np.where(on_glass, 1.1, 0.75) * tissue_texture
    flat = np.bincount(piece, view.texture_of(channel=0)[red], count) / area < _ROUGH
    return red & ((stroke & (smooth | (texture < _ROUGH))) | (on_glass & flat)).take(labels)


def _spread(view: _View, ink: np.ndarray, likely: np.ndarray) -> np.ndarray:
    """Follows sure ink into the fainter parts of its stroke, for a short way."""
    if not ink.any():
        return ink
    return masks.touching(ink | (masks.wide_parts(likely, 1) & masks.grow(ink, view.pixels(1000))), ink)


def _typical(values: np.ndarray, where: np.ndarray) -> float:
    chosen = values[::3, ::3][where[::3, ::3]]
    return float(np.median(chosen)) if len(chosen) else 0.0


def _long_pieces(mask: np.ndarray, length: int) -> np.ndarray:
    """The pieces that reach this far, or half across a small frame."""
    outlines = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    length = min(length, max(mask.shape) // 2)
    seeds = np.zeros_like(mask)
    for outline in outlines:
        if max(cv2.boundingRect(outline)[2:]) >= length:
            seeds[outline[0, 0, 1], outline[0, 0, 0]] = True
    return masks.touching(mask, seeds)
