"""How well a sample is focused."""

import cv2
import numpy as np


def sharpness(sample: np.ndarray) -> float:
    """Fine detail as a share of all detail."""
    green = np.ascontiguousarray(sample[::8, :, sample.shape[2] // 2])
    fine = cv2.norm(green[:, 1:], green[:, :-1], cv2.NORM_L2)
    coarse = cv2.norm(green[:, 4:], green[:, :-4], cv2.NORM_L2)
    return float(fine / (coarse + 1))
