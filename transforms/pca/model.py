"""model.json: all that is needed to project new rows."""

import json
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from imaging_io import storage
from imaging_io.errors import UsageError
from transforms.kernels.pca import project

MODEL_NAME = "model.json"


@dataclass(frozen=True)
class Model:
    columns: tuple[str, ...]
    mean: np.ndarray
    scale: np.ndarray  # 0 for a constant column, which then counts as 0
    components: np.ndarray  # one in each row
    scree: np.ndarray  # the share of the variance of each of these, and of some more
    fitted_rows: int

    def transform(self, rows: np.ndarray) -> np.ndarray:
        """Scores of shape (rows, components), from rows of shape (rows, columns)."""
        return project(rows.T, self.mean, self.scale, self.components).T

    def to_json(self) -> dict[str, object]:
        return {
            "columns": self.columns,
            "mean": self.mean.tolist(),
            "scale": self.scale.tolist(),
            "components": self.components.tolist(),
            "explained_variance_ratio": self.scree[: len(self.components)].tolist(),
            "scree": self.scree.tolist(),
            "fitted_rows": self.fitted_rows,
        }

    @classmethod
    def read(cls, path: str, components: int | None = None) -> Self:
        """From the file, or from the folder that holds it; with only its first components, if asked."""
        path = path if storage.stat(path) else storage.join(path, MODEL_NAME)
        if storage.stat(path) is None:
            raise UsageError(f"--model: there is no {path}. Name the {MODEL_NAME} of an earlier run.")
        try:
            stored = json.loads(storage.read_bytes(path))
            mean, scale, axes = (np.array(stored[name], float) for name in ("mean", "scale", "components"))
            scree = np.array(stored.get("scree", stored["explained_variance_ratio"]), float)
            model = cls(tuple(map(str, stored["columns"])), mean, scale, axes, scree, stored.get("fitted_rows", 0))
            model._check()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is not a PCA model ({error!r}). Name the {MODEL_NAME} of a run.") from None
        if components and components > len(model.components):
            raise UsageError(f"--components={components}, but {path} has {len(model.components)}. Fit a new model.")
        return replace(model, components=model.components[:components])

    def _check(self) -> None:
        shapes = {self.mean.shape, self.scale.shape, self.components.shape[1:], (len(self.columns),)}
        if len(shapes) > 1 or not self.columns or self.scree.ndim != 1 or len(self.scree) < len(self.components):
            raise ValueError("its arrays differ in length")
        if not all(np.isfinite(array).all() for array in (self.mean, self.scale, self.components, self.scree)):
            raise ValueError("it holds a number that is not finite")
