"""Pictures with known stains, and the marks that labs leave on slides."""

import functools

import cv2
import numpy as np

from pipelines.demo_slides import draw_tissue

GLASS = (244, 243, 245)
HAEMATOXYLIN, EOSIN, DAB = (0.62, 0.73, 0.29), (0.15, 0.85, 0.5), (0.27, 0.57, 0.78)
PENS = {"green": (40, 150, 120), "blue": (40, 80, 190), "red": (225, 35, 45), "black": (35, 35, 38)}


@functools.cache
def section(lab="north", tumour=0.3):
    """1024 px of drawn tissue on glass, at 0.5 microns a pixel."""
    image = draw_tissue(1024, 1024, seed=1, lab=lab, tumour=tumour)
    image.flags.writeable = False
    return image


def noisy(levels, sigma=1.5):
    return np.rint(levels + np.random.default_rng(0).normal(0, sigma, np.shape(levels))).clip(0, 255).astype(np.uint8)


def texture(shape, grain, seed=0):
    """Smooth noise from 0 to 1."""
    coarse = np.random.default_rng(seed).random((shape[0] // grain + 1, shape[1] // grain + 1))
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_LINEAR)


def dyed(*layers, glass=GLASS, sigma=1.5):
    """Glass seen through (amounts, stain vector) layers."""
    return noisy(np.array(glass) * np.exp(-sum(np.multiply.outer(*layer) for layer in layers)), sigma)


def two_stains(first=HAEMATOXYLIN, second=EOSIN, strength=1.0, glass=GLASS):
    """256 px of nuclei in the first stain and stroma in the second, with 32 rows of glass on top."""
    nuclei = texture((256, 256), 8) > 0.68
    amount = strength * (0.5 + texture((256, 256), 5, seed=1))
    amount[:32] = 0
    return dyed((1.4 * amount * nuclei, first), (0.7 * amount * ~nuclei, second), glass=glass)


def counterstained(haematoxylin=HAEMATOXYLIN, dab=0.0, sigma=1.5):
    """512 px of immunohistochemistry: haematoxylin, with this much DAB in a few nuclei."""
    nuclei = texture((512, 512), 8) > 0.62
    positive = nuclei & (texture((512, 512), 24, seed=3) > 0.72) & (dab > 0)
    amount = 0.25 + nuclei * np.where(positive, 0.3, 0.9)
    return dyed((amount, haematoxylin), (dab * positive, DAB), sigma=sigma)


def fat(shape, where, loss=(2, 6, 3.5)):
    """Levels taken from an overview of 8 microns a pixel by the walls of fat cells, each far thinner than a pixel."""
    centres = np.random.default_rng(0).random(shape) < 0.01
    cells = cv2.distanceTransformWithLabels((~centres).view(np.uint8), cv2.DIST_L2, 3)[1]
    walls = (cells != np.roll(cells, 1, axis=0)) | (cells != np.roll(cells, 1, axis=1))
    return np.multiply.outer(walls & where, loss)


def nuclear_hue(image):
    """The CIELAB hue of the darkest 5%, in degrees."""
    lab = cv2.cvtColor(image.astype(np.float32) / 255, cv2.COLOR_RGB2Lab).reshape(-1, 3)
    _, a, b = lab[lab[:, 0] <= np.percentile(lab[:, 0], 5)].mean(axis=0)
    return np.degrees(np.arctan2(b, a))


def eosin_only(amount=0.6, sigma=3):
    return dyed((amount * (0.95 + 0.1 * texture((256, 256), 16)), EOSIN), sigma=sigma)


def disc(shape, centre, radius):
    return cv2.circle(np.zeros(shape, np.uint8), centre, radius, 1, -1).view(bool)


def line(shape, start, end, width):
    return cv2.line(np.zeros(shape, np.uint8), start, end, 1, width).view(bool)


def marked(image, where, colour, opaque=False):
    """Ink lies on the coverslip, out of focus, and filters the light unless it is opaque."""
    cover = cv2.GaussianBlur(where.astype(np.float32), (0, 0), 1.5)[..., None]
    ink = np.array(colour) if opaque else image * (np.array(colour) / 245)
    return noisy(image * (1 - cover) + ink * cover, 0.5)


def pixel_noise(image):
    return np.diff(image.astype(float), axis=1).std(axis=(0, 1))


def difference(one, other):
    return np.abs(one.astype(int) - other)
