"""What the settings ask of each header."""

from imaging_io.dicom.header import Selection
from transforms.dicom.settings import DicomSettings


def selection_of(settings: DicomSettings, keywords: tuple[str, ...]) -> Selection:
    """`keywords` are those whose values each frame keeps."""
    return Selection(
        settings.modalities(),
        settings.filters(),
        keywords,
        settings.assume_rescale,
        standard_orientation=settings.orientation == "standard",
        also_take=settings.also_take,
        curves=None in settings.windows(),
    )
