"""File formats: slides, DICOM, label tables, shards, the dataset and its loaders. Imports without Beam."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from imaging_io.dataset.opening import Dataset, open_dataset

__all__ = ["Dataset", "open_dataset"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing a light module of this package does not load NumPy and Arrow.
    if name in __all__:
        from imaging_io.dataset import opening

        return getattr(opening, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
