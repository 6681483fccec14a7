"""The composite transforms, and the settings that they take.

Each name is imported when first used, so that `transforms.kernels` and the settings load without Beam.
"""

import importlib
from typing import Any

_EXPORTS = {
    "AssembleFeatures": "pca.assemble",
    "Batch": "batch",
    "DicomSettings": "dicom_settings",
    "HounsfieldRescale": "dicom_pixels",
    "FitPCA": "pca.fit",
    "ListInputs": "inputs",
    "MapSamples": "map_samples",
    "ReadDicom": "dicom",
    "PCASettings": "pca.settings",
    "ProjectPCA": "pca.project",
    "ReadLabels": "labels",
    "ReadSlide": "read_slide",
    "Resize": "dicom_pixels",
    "Sample": "batch",
    "SlideSettings": "slide_settings",
    "StainNormalize": "stain",
    "Standardize": "pca.fit",
    "Thin": "thin",
    "TileAndFilter": "tile_and_filter",
    "Window": "dicom_pixels",
    "WriteDataset": "write",
    "WriteParquet": "write",
    "WriteScores": "pca.project",
    "WriteTFRecord": "write",
    "WriteWebDataset": "write",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
