"""A few numbers that describe an image's colour and texture, or the image itself made small."""

import cv2
import numpy as np

REDUCED_SIDE = 16
_PERCENTILES = (10, 50, 90)
_TEXTURE_SCALES = (1, 2, 4, 8)  # pixels
_COLOUR_SIDE = 64  # pixels sampled along a side
_VOLUME_SLICES = 8
_GLASS_LEVEL = 215  # in every channel


def descriptor_names(channels: int) -> list[str]:
    measures = ["mean", "std", *(f"p{percentile}" for percentile in _PERCENTILES)]
    if channels > 1:
        measures += ["tint", "tint_slope"]
    colour = [f"c{channel}_{measure}" for measure in measures for channel in range(channels)]
    return colour + [f"texture_{scale}" for scale in _TEXTURE_SCALES]


def describe(image: np.ndarray, on_glass: bool = False) -> np.ndarray:
    """For an image of shape ([depth,] height, width, channels). A volume gives the mean of some slices.

    `on_glass` leaves near-white pixels out of the colours, or the share of glass would outweigh the stain.
    """
    if image.ndim == 4:
        return np.mean([describe(plane) for plane in image[:: -(-len(image) // _VOLUME_SLICES)]], axis=0)
    height, width, channels = image.shape
    sampled = image[:: max(height // _COLOUR_SIDE, 1), :: max(width // _COLOUR_SIDE, 1)]
    values = sampled.reshape(-1, channels).T.astype(np.float32, order="C")
    if on_glass and (tissue := values.min(axis=0) < _GLASS_LEVEL).any():
        values = values.compress(tissue, axis=1)
    pixels = np.sort(values)
    ranks = [(pixels.shape[1] - 1) * percentile // 100 for percentile in _PERCENTILES]
    colour = [pixels.mean(axis=1, dtype=np.float64), pixels.std(axis=1, dtype=np.float64), *pixels[:, ranks].T]
    if channels > 1:
        colour += _tints(values.astype(np.float64))
    return np.concatenate([*colour, _texture(image)])


def pixel_names(channels: int) -> list[str]:
    return [f"pixel_c{c}_{y}_{x}" for c, y, x in np.ndindex(channels, REDUCED_SIDE, REDUCED_SIDE)]


def reduce_pixels(image: np.ndarray) -> np.ndarray:
    """The image, or a volume's middle slice, averaged down to a small square for each channel."""
    plane = image[len(image) // 2] if image.ndim == 4 else image
    channels = np.ascontiguousarray(plane.transpose(2, 0, 1), np.float32)
    small = [cv2.resize(one, (REDUCED_SIDE, REDUCED_SIDE), interpolation=cv2.INTER_AREA) for one in channels]
    return np.ravel(small).astype(np.float64)


def _tints(pixels: np.ndarray) -> list[np.ndarray]:
    """How far each channel lies from grey, and how that changes with brightness: a stain's hue, whatever its amount."""
    grey = pixels.mean(axis=0)
    tint, centred = pixels - grey, grey - grey.mean()
    variance = centred @ centred
    return [tint.mean(axis=1), tint @ centred / variance if variance else np.zeros(len(pixels))]


def _texture(image: np.ndarray) -> list[float]:
    """The strength of detail at each level of a pyramid."""
    grey = image[..., 0].astype(np.float32)
    for channel in range(1, image.shape[2]):
        grey += image[..., channel]
    strengths = []
    for _ in _TEXTURE_SCALES:
        strengths.append(cv2.norm(cv2.Laplacian(grey, cv2.CV_32F), cv2.NORM_L1) / grey.size / image.shape[2])
        grey = cv2.pyrDown(grey)
    return strengths
