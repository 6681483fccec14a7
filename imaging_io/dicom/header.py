"""One pass over a file's header: is it an image to take, which series is it in, and where are its frames."""

import functools
import hashlib
import posixpath
import re
from dataclasses import dataclass
from typing import BinaryIO

from pydicom.config import IGNORE
from pydicom.uid import UID

from imaging_io import storage
from imaging_io.dicom.calibration import calibration, pixel_format
from imaging_io.dicom.elements import DataSet, Elements, read_data_set
from imaging_io.dicom.frames import Frame, Instance, Plane
from imaging_io.dicom.keywords import TAGS
from imaging_io.dicom.pixels import locate_frames
from imaging_io.errors import SourceError, is_environment_fault
from imaging_io.storage import FileInfo
from imaging_io.storage.probes import Probe

MAX_FRAMES = 20_000
_KEYWORDS = """
    ImageType SOPClassUID SOPInstanceUID SeriesDate SeriesTime Modality SeriesDescription PatientID EchoNumbers
    ImagerPixelSpacing StudyInstanceUID SeriesInstanceUID SeriesNumber AcquisitionNumber InstanceNumber
    ImagePositionPatient ImageOrientationPatient FrameOfReferenceUID TemporalPositionIdentifier SamplesPerPixel
    PhotometricInterpretation NumberOfFrames Rows Columns PixelSpacing BitsAllocated BitsStored HighBit
    PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit BurnedInAnnotation WindowCenter WindowWidth
    RescaleIntercept RescaleSlope RescaleType ModalityLUTSequence SharedFunctionalGroupsSequence
    PerFrameFunctionalGroupsSequence
"""
# The functional groups of an enhanced image that stand in for a classic image's elements (PS3.3 C.7.6.16.2).
_GROUPS = (
    "PixelMeasuresSequence",
    "FrameContentSequence",
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
)
_STORAGE_CLASSES = "1.2.840.10008.5.1.4.1.1."
_SECONDARY_CAPTURE = re.compile(re.escape(_STORAGE_CLASSES) + r"7(\.\d)?")
_NOT_ANATOMY = re.compile(r"SCREEN ?SAVE|DOSE[ _]?(INFO|REPORT)|PROT\b")


@dataclass(frozen=True)
class Selection:
    """Which images to take, and what to keep of their headers."""

    modalities: tuple[str, ...] = ("CT",)
    filters: tuple[tuple[str, str], ...] = ()  # a keyword, and a pattern to find in its value
    keywords: tuple[str, ...] = ()  # for Frame.values
    assumed_rescale: tuple[float, ...] = ()

    @functools.cached_property
    def tags(self) -> frozenset[int]:
        names = (*_KEYWORDS.split(), *self.keywords, *(keyword for keyword, _ in self.filters))
        return frozenset(TAGS[name] for name in names)


def read_header(file: FileInfo, selection: Selection) -> list[Frame]:
    """A file's frames. Raises SourceError for one that is not a wanted image (skipped) or is broken (failed)."""
    try:
        with storage.open_read(file.path) as stream:
            return _frames(file, stream, selection)
    except SourceError as error:
        if error.reason == "not_dicom":
            _refuse_failed_copy(file)
        raise
    except Exception as error:
        if is_environment_fault(error):
            raise
        # A parser's message may quote the header's bytes, and so a patient's details.
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise SourceError(
            "bad_header", f"The header cannot be read ({cause}). Copy or export the file again."
        ) from None


def _refuse_failed_copy(file: FileInfo) -> None:
    """A file that is named as DICOM and is not must not pass for a stray one. Hidden files are only companions."""
    name = posixpath.basename(file.path).lower()
    is_named = re.fullmatch(r"[^.].*\.(dcm|dicom|ima)", name)
    # DICOM often has no extension, or a UID for a name.
    if (is_named and file.size < 132) or (not file.size and re.fullmatch(r"[^._][^.]*|.*\.\d+", name)):
        raise SourceError("truncated", f"The file has only {file.size} bytes. Copy it again.")
    if is_named:
        raise SourceError("bad_header", "It is named as a DICOM file, but does not begin as one. Copy it again.")


def _frames(file: FileInfo, stream: BinaryIO, selection: Selection) -> list[Frame]:
    data = read_data_set(stream, file.size, selection.tags)
    elements = data.elements
    modality = _modality(data)
    _screen(data, modality, selection)
    layers = _frame_elements(elements)
    for keyword, pattern in selection.filters:
        if not re.search(pattern, layers[0].text(keyword)):
            raise SourceError("filtered_out", f"Its {keyword} does not match --series_filter.", "skipped")
    format = pixel_format(elements, data.syntax)
    sop_uid = elements.code("SOPInstanceUID") or data.meta.code("MediaStorageSOPInstanceUID")
    series_uid = elements.code("SeriesInstanceUID") or _stand_in_series_uid(file, elements)
    stream.seek(0)
    instance = Instance(file, series_uid, sop_uid, len(layers), format, Probe.of(0, stream.read(data.pixel_offset)))
    known = {"SOPInstanceUID": sop_uid, "SeriesInstanceUID": series_uid, "TransferSyntaxUID": data.syntax}
    # A classic multi-frame image gives the position of its first frame only.
    has_positions = len(layers) == 1 or layers[0] is not layers[1]
    return [
        Frame(
            instance,
            number,
            *span,
            calibration(layer, format, modality == "CT", selection.assumed_rescale),
            _plane(layer.numbers("ImageOrientationPatient", 6), _spacing(layer)),
            layer.numbers("ImagePositionPatient", 3) if has_positions else None,
            _phase(layer),
            elements.first_number("InstanceNumber") or 0,
            tuple(known.get(keyword) or layer.text(keyword) for keyword in selection.keywords),
        )
        for number, (layer, span) in enumerate(zip(layers, locate_frames(stream, data, instance), strict=True))
    ]


def _sop_class(data: DataSet) -> str:
    return data.elements.code("SOPClassUID") or data.meta.code("MediaStorageSOPClassUID")


def _modality(data: DataSet) -> str:
    is_ct_class = f"{_sop_class(data)}.".startswith(f"{_STORAGE_CLASSES}2.")
    return data.elements.code("Modality").upper() or ("CT" if is_ct_class else "")


def _without_pixels(data: DataSet) -> SourceError:
    sop_class = _sop_class(data)
    name = UID(sop_class, validation_mode=IGNORE).name
    if not data.has_preamble and not sop_class.startswith("1."):
        return SourceError("not_dicom", "Not a DICOM file.", "skipped")
    if "Image Storage" in name or _STORAGE_CLASSES.startswith(sop_class) or not re.fullmatch(r"[\d.]+", sop_class):
        return SourceError("truncated", "The file is cut or damaged before its pixel data. Copy or export it again.")
    return SourceError("not_an_image", f"Holds no image: {name}.", "skipped")


def _screen(data: DataSet, modality: str, selection: Selection) -> None:
    """Skips the images that would pollute a training set, or that were not asked for."""
    elements, image_type = data.elements, data.elements.code("ImageType").upper()
    if data.pixel_length is None:
        error = _without_pixels(data)
        # A broken image does not count as a failure if it was not wanted anyway.
        if error.status == "skipped" or modality in selection.modalities or not re.fullmatch("[A-Z]{2,}", modality):
            raise error
    if modality not in selection.modalities:
        remedy = f" Pass --modality={modality[:16]} to take it." if modality.isalnum() else ""
        raise SourceError("other_modality", f"Its modality is {modality[:16] or 'missing'}.{remedy}", "skipped")
    if "LOCALIZER" in image_type:
        raise SourceError("localizer", "A localizer (scout view).", "skipped")
    # Radiographs are often exported as secondary captures; on a CT or MR scanner, those are screens.
    is_capture = modality in ("CT", "MR", "PT") and _SECONDARY_CAPTURE.fullmatch(_sop_class(data))
    if is_capture or _NOT_ANATOMY.search(image_type):
        raise SourceError("secondary_capture", "A secondary capture, such as a dose screen.", "skipped")
    if elements.code("BurnedInAnnotation").upper() == "YES":
        raise SourceError("burned_in_annotation", "Its pixels show text that may identify the patient.", "skipped")
    photometric = elements.code("PhotometricInterpretation")
    if (elements.word("SamplesPerPixel") or 1) != 1 or photometric == "PALETTE COLOR":
        raise SourceError("colour_image", "A colour image; only greyscale is read.", "skipped")


def _frame_elements(elements: Elements) -> list[Elements]:
    """For each frame, the elements that apply to it."""
    count = int((elements.numbers("NumberOfFrames", 1) or (1,))[0]) or 1
    if not 0 < count <= MAX_FRAMES:
        raise SourceError("too_large", f"The header claims {count} frames; the limit is {MAX_FRAMES}. Check it.")
    for shared in elements.items("SharedFunctionalGroupsSequence"):
        elements = elements.overlaid(_groups(shared))
    per_frame = elements.items("PerFrameFunctionalGroupsSequence")
    if per_frame and len(per_frame) != count:
        raise SourceError("bad_header", f"It describes {len(per_frame)} of {count} frames. Export the file again.")
    return [elements.overlaid(_groups(own)) for own in per_frame] or [elements] * count


def _groups(item: Elements) -> list[Elements]:
    return [group for keyword in _GROUPS for group in item.items(keyword)]


def _spacing(elements: Elements) -> tuple[float, ...] | None:
    return elements.numbers("PixelSpacing", 2) or elements.numbers("ImagerPixelSpacing", 2)


@functools.lru_cache(maxsize=256)
def _plane(orientation: tuple[float, ...] | None, spacing: tuple[float, ...] | None) -> Plane:
    """Values that describe no grid, such as the zeros that some anonymisers leave, count as absent."""
    if orientation:
        a, b = orientation[:3], orientation[3:]
        products = (sum(x * y for x, y in zip(u, v, strict=True)) for u, v in ((a, a), (b, b), (a, b)))
        if any(abs(found - expected) > 0.02 for found, expected in zip(products, (1, 1, 0), strict=True)):
            orientation = None
    if spacing and all(1e-6 < side < 1e3 for side in spacing):
        return Plane(orientation, (spacing[0], spacing[1]))
    return Plane(orientation, None)


def _phase(elements: Elements) -> tuple[float, ...]:
    time = elements.first_number("TemporalPositionIdentifier") or int(elements.text("TemporalPositionIndex") or 0)
    stack, echo, acquisition = map(elements.first_number, ("StackID", "EchoNumbers", "AcquisitionNumber"))
    return time, stack or 0, echo or 0, acquisition or elements.word("FrameAcquisitionNumber") or 0


def _stand_in_series_uid(file: FileInfo, elements: Elements) -> str:
    """For a file whose series UID was blanked: a UID (PS3.5 B.2) from what else tells one series from another."""
    names = ("StudyInstanceUID", "SeriesNumber", "SeriesDate", "SeriesTime", "SeriesDescription", "Modality")
    place = elements.raw("FrameOfReferenceUID") or posixpath.dirname(file.path).encode(errors="surrogateescape")
    digest = hashlib.blake2b(b"|".join([place, *map(elements.raw, names)]), digest_size=16).digest()
    return f"2.25.{int.from_bytes(digest)}"
