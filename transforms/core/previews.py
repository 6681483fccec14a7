"""Small pictures that a transform leaves for report.html."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from imaging_io import storage
from transforms.core.run import Run, digest


@dataclass(frozen=True)
class Preview:
    """One card of the report: a slide or a series. Pictures come from `picture`."""

    title: str
    overview: str = ""
    strips: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a row of pictures under each caption
    facts: Mapping[str, str] = field(default_factory=dict)
    histogram: Sequence[int] = ()  # equal bins over `histogram_range`
    histogram_range: Sequence[float] = ()
    histogram_unit: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)  # the CSS colour of each class that is drawn

    def save(self, run: Run, source: str) -> None:
        """Files the card under one of its sources. That source's row decides whether the report shows it."""
        with storage.writing_behind(leads=True):  # a resumed job makes no card for a unit that has a receipt
            for writer, _ in () if run.settings.plan_only else run.branches():
                storage.write_bytes(writer.work_path("previews", preview_name(source)), json.dumps(vars(self)).encode())

    @classmethod
    def load_each(cls, paths: Sequence[str]) -> list["Preview"]:
        return [cls(**json.loads(data)) for data in storage.read_each(paths)]


def preview_name(source: str) -> str:
    return f"{digest(source)}.json"


def shrink(image: np.ndarray, side: int) -> np.ndarray:
    """The image with its longer side at `side` pixels."""
    step = max(1, max(image.shape[:2]) // (2 * side))  # skipping pixels first makes a large image cheap
    scale = side / max(image.shape[:2])
    size = [max(1, round(length * scale)) for length in image.shape[1::-1]]
    if step > 1:
        image = cv2.resize(image, [2 * length for length in size], interpolation=cv2.INTER_NEAREST)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if step > 1 else cv2.INTER_LINEAR)


def picture(image: np.ndarray, side: int = 96) -> str:
    """A uint8 RGB or grey image as a base64 JPEG of that longer side."""
    small = shrink(image, side)
    _, jpeg = cv2.imencode(".jpg", small[..., ::-1] if small.ndim == 3 else small, [cv2.IMWRITE_JPEG_QUALITY, 80])
    return base64.b64encode(jpeg).decode()
