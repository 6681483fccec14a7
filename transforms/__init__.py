"""The composite transforms, and the settings that they take.

Each name is imported when first used, so that `transforms.kernels` and the settings load without Beam.
"""

import importlib
from typing import Any

_EXPORTS = {
    "AssembleFeatures": "pca.assemble",
    "Batch": "core.batch",
    "DicomSettings": "dicom.settings",
    "Embed": "embed.transform",
    "ExportDataset": "export.write",
    "ExportSettings": "export.settings",
    "FitPCA": "pca.fit",
    "HounsfieldRescale": "volumes.rescale",
    "ListInputs": "core.inputs",
    "MapBatches": "core.own_steps",
    "MapSamples": "core.own_steps",
    "NiftiSettings": "nifti.settings",
    "PCASettings": "pca.settings",
    "ProjectPCA": "pca.project",
    "ReadDicom": "dicom.read",
    "ReadLabels": "cohort.labels",
    "ReadNifti": "nifti.read",
    "ReadSlide": "slides.read",
    "Resize": "volumes.resize",
    "Sample": "core.sample",
    "SlideSettings": "slides.settings",
    "StainNormalize": "slides.stain",
    "Standardize": "pca.fit",
    "Thin": "cohort.thin",
    "TileAndFilter": "slides.tile_and_filter",
    "Window": "volumes.window",
    "WriteDataset": "output.write",
    "WriteParquet": "output.write",
    "WriteScores": "pca.project",
    "WriteTFRecord": "output.write",
    "WriteWebDataset": "output.write",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
