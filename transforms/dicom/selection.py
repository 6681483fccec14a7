"""What the settings ask of each header, and of each stack."""

from collections.abc import Sequence

from imaging_io.dicom.frames import Frame
from imaging_io.dicom.header import Selection
from imaging_io.dicom.series import plane_name
from imaging_io.errors import SourceError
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


def screen_stack(stack: Sequence[Frame], settings: DicomSettings) -> SourceError | None:
    """Why --plane or --min_slices leaves it out."""
    if settings.plane and (plane := plane_name(stack[0])) not in settings.plane:
        cause = f"It is {plane}" if plane else "It has no orientation"
        return SourceError("other_plane", f"{cause}, and --plane takes {' or '.join(settings.plane)}.", "skipped")
    if len(stack) < settings.min_slices:
        detail = f"Its stack has {len(stack):,} slice(s), and --min_slices is {settings.min_slices:,}."
        return SourceError("too_few_slices", detail, "skipped")
    return None
