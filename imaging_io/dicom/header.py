"""One pass over a file's header: is it an image to take, which series is it in, and where are its frames."""

import functools
import hashlib
import posixpath
import re
import struct
from dataclasses import dataclass
from typing import BinaryIO

from pydicom.config import IGNORE
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian

from imaging_io import storage
from imaging_io.dicom.calibration import calibration, pixel_format, with_curve
from imaging_io.dicom.conditions import Condition, holds
from imaging_io.dicom.elements import Elements
from imaging_io.dicom.frames import Frame, Instance
from imaging_io.dicom.keywords import SEQUENCES, TAGS
from imaging_io.dicom.nested import OWN_IDS, find_nested
from imaging_io.dicom.parsing import DataSet, read_data_set
from imaging_io.dicom.pixels import locate_frames
from imaging_io.dicom.placement import classic_positions, phase_of, plane_of
from imaging_io.dicom.screening import screen_frame
from imaging_io.dicom.traits import TRAIT_KEYWORDS, traits_of
from imaging_io.errors import SourceError, is_environment_fault
from imaging_io.storage import FileInfo
from imaging_io.storage.probes import Probe

MAX_FRAMES = 20_000
_DEFLATE_SLACK = 2**14
_KEYWORDS = """
    ImageType SOPClassUID SOPInstanceUID SeriesDate SeriesTime Modality SeriesDescription PatientID EchoNumbers
    ImagerPixelSpacing StudyInstanceUID SeriesInstanceUID SeriesNumber AcquisitionNumber InstanceNumber
    ImagePositionPatient ImageOrientationPatient FrameOfReferenceUID TemporalPositionIdentifier SamplesPerPixel
    PhotometricInterpretation NumberOfFrames Rows Columns PixelSpacing BitsAllocated BitsStored HighBit
    PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit BurnedInAnnotation WindowCenter WindowWidth
    RescaleIntercept RescaleSlope RescaleType ModalityLUTSequence SharedFunctionalGroupsSequence
    PerFrameFunctionalGroupsSequence AcquisitionTime DerivationDescription DerivationCodeSequence
    VolumeBasedCalculationTechnique RealWorldValueMappingSequence VOILUTFunction PresentationLUTShape SliceThickness
    SpecificCharacterSet SpacingBetweenSlices SliceLocationVector GridFrameOffsetVector FrameTime FrameTimeVector
"""
# The functional groups of an enhanced image that stand in for a classic image's elements (PS3.3 C.7.6.16.2).
_GROUPS = (
    "PixelMeasuresSequence",
    "FrameContentSequence",
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "MRImageFrameTypeSequence",
)
_MAPPINGS = "RealWorldValueMappingSequence"
_AS_MASKS = " Give its folder as --annotations to store it as masks."
_STORAGE_CLASSES = "1.2.840.10008.5.1.4.1.1."


@dataclass(frozen=True)
class Selection:
    """Which images to take, and what to keep of their headers."""

    modalities: tuple[str, ...] = ("CT",)
    filters: tuple[Condition, ...] = ()
    keywords: tuple[str, ...] = ()  # for Frame.values
    assumed_rescale: tuple[float, ...] = ()
    standard_orientation: bool = True
    also_take: tuple[str, ...] = ()  # reasons not to skip an image for
    curves: bool = False  # whether to keep VOI LUTs, which are large

    @functools.cached_property
    def named(self) -> tuple[str, ...]:
        return (*self.keywords, *(condition.keyword for condition in self.filters))

    @functools.cached_property
    def may_be_nested(self) -> tuple[str, ...]:
        return tuple(keyword for keyword in dict.fromkeys(self.named) if keyword not in OWN_IDS)

    @functools.cached_property
    def tags(self) -> frozenset[int]:
        names = (*_KEYWORDS.split(), *TRAIT_KEYWORDS, *self.named, *(["VOILUTSequence"] if self.curves else []))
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
    stream.seek(0)
    # In a deflated file, the offset counts inflated bytes, and the header may end a little beyond it.
    header = stream.read(data.pixel_offset + (data.syntax == DeflatedExplicitVRLittleEndian) * _DEFLATE_SLACK)
    if _has_nested(data, header, selection.may_be_nested):
        stream.seek(0)
        elements = read_data_set(stream, file.size, {*selection.tags, *SEQUENCES}).elements
    layers, searched = _frame_elements(elements, selection.may_be_nested)
    wanted = _wanted(layers, searched, modality, _sop_class(data), selection)
    format, is_ct = pixel_format(elements, data.syntax), modality == "CT"
    sop_uid = elements.code("SOPInstanceUID") or data.meta.code("MediaStorageSOPInstanceUID")
    series_uid = elements.code("SeriesInstanceUID") or _stand_in_series_uid(file, elements)
    instance = Instance(file, series_uid, sop_uid, len(layers), format, Probe.of(0, header))
    known = {"SOPInstanceUID": sop_uid, "SeriesInstanceUID": series_uid, "TransferSyntaxUID": data.syntax}
    spans, frames = locate_frames(stream, data, instance), []
    is_classic_stack = len(layers) > 1 and layers[0] is layers[1]
    positions = classic_positions(layers[0], len(layers), is_ct) if is_classic_stack else None
    for number in wanted:
        layer = layers[number]
        meaning = calibration(layer, format, is_ct, selection.assumed_rescale)
        plane, turn = plane_of(layer, selection.standard_orientation)
        frame = Frame(
            instance,
            number,
            *spans[number],
            with_curve(meaning, layer, format) if selection.curves else meaning,
            plane,
            positions[number] if positions else layer.numbers("ImagePositionPatient", 3),
            phase_of(layer),
            elements.first_number("InstanceNumber") or 0,
            tuple([known.get(keyword) or searched[number].text(keyword) for keyword in selection.keywords]),
            turn,
            elements.first_number("AcquisitionTime") or 0,
            traits_of(layer),
        )
        frames.append(frame)
    return frames


def _has_nested(data: DataSet, header: bytes, keywords: tuple[str, ...]) -> bool:
    """Whether a keyword with no value may have one in a sequence. Those are slow to parse, and mostly passed over."""
    layout = "<HH" if data.elements.little_endian else ">HH"
    return any(
        data.syntax == DeflatedExplicitVRLittleEndian or struct.pack(layout, *divmod(TAGS[keyword], 2**16)) in header
        for keyword in keywords
        if not data.elements.raw(keyword)
    )


def _wanted(
    layers: list[Elements], searched: list[Elements], modality: str, sop_class: str, selection: Selection
) -> list[int]:
    """The numbers of the frames to take. Raises SourceError if there is none."""
    errors = [
        screen_frame(layer, modality, sop_class, selection.also_take, bool(selection.assumed_rescale))
        or _filter(values, selection)
        for layer, values in zip(layers, searched, strict=True)
    ]
    if errors[0] and all(errors):
        raise errors[0]
    return [number for number, error in enumerate(errors) if not error]


def _filter(elements: Elements, selection: Selection) -> SourceError | None:
    for condition in selection.filters:
        if not holds(condition, value := elements.text(condition.keyword)):
            fault = "does not match" if value else "is missing, so it does not match"
            return SourceError("filtered_out", f"Its {condition.keyword} {fault} --series_filter.", "skipped")
    return None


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
    hint = _AS_MASKS if _modality(data) == "RTSTRUCT" else ""
    return SourceError("not_an_image", f"Holds no image: {name}.{hint}", "skipped")


def _screen(data: DataSet, modality: str, selection: Selection) -> None:
    """Skips the files that hold no greyscale image of a wanted modality, or that may show a name."""
    elements = data.elements
    if data.pixel_length is None:
        error = _without_pixels(data)
        # A broken image does not count as a failure if it was not wanted anyway.
        if error.status == "skipped" or modality in selection.modalities or not re.fullmatch("[A-Z]{2,}", modality):
            raise error
    if modality == "SEG":
        raise SourceError("not_an_image", f"Holds no image: a segmentation.{_AS_MASKS}", "skipped")
    if modality not in selection.modalities:
        remedy = f" Pass --modality={modality[:16]} to take it." if modality.isalnum() else ""
        raise SourceError("other_modality", f"Its modality is {modality[:16] or 'missing'}.{remedy}", "skipped")
    if elements.code("BurnedInAnnotation").upper() == "YES":
        raise SourceError("burned_in_annotation", "Its pixels show text that may identify the patient.", "skipped")
    photometric = elements.code("PhotometricInterpretation")
    if (elements.word("SamplesPerPixel") or 1) != 1 or photometric == "PALETTE COLOR":
        raise SourceError("colour_image", "A colour image; only greyscale is read.", "skipped")


def _frame_elements(elements: Elements, keywords: tuple[str, ...]) -> tuple[list[Elements], list[Elements]]:
    """For each frame, the elements that apply to it; and the same with these keywords' values from any sequence.

    The two are apart so that asking for a keyword never changes how the pixels are read.
    """
    count = int((elements.numbers("NumberOfFrames", 1) or (1,))[0]) or 1
    if not 0 < count <= MAX_FRAMES:
        raise SourceError("too_large", f"The header claims {count} frames; the limit is {MAX_FRAMES}. Check it.")
    shared = elements.items("SharedFunctionalGroupsSequence")
    per_frame = elements.items("PerFrameFunctionalGroupsSequence")
    if per_frame and len(per_frame) != count:
        raise SourceError("bad_header", f"It describes {len(per_frame)} of {count} frames. Export the file again.")
    for item in shared:
        elements = elements.overlaid(_groups(item))
    layers = [elements.overlaid(_groups(own)) for own in per_frame] or [elements] * count
    if not (missing := [keyword for keyword in keywords if not elements.text(keyword)]):
        return layers, layers
    common = _nested(missing, [*shared, elements])
    owns = [_nested(missing, [own]) for own in per_frame] or [[]] * count
    return layers, [layer.overlaid([*common, *own]) for layer, own in zip(layers, owns, strict=True)]


def _groups(item: Elements) -> list[Elements]:
    groups = [group for keyword in _GROUPS for group in item.items(keyword)]
    # This group has an item for each mapping, so it stays a sequence.
    return [*groups, item.only(_MAPPINGS)] if item.items(_MAPPINGS) else groups


def _nested(keywords: list[str], places: list[Elements]) -> list[Elements]:
    return [item.only(keyword) for keyword in keywords if (item := find_nested(keyword, places))]


def _stand_in_series_uid(file: FileInfo, elements: Elements) -> str:
    """For a file whose series UID was blanked: a UID (PS3.5 B.2) from what else tells one series from another."""
    names = ("StudyInstanceUID", "SeriesNumber", "SeriesDate", "SeriesTime", "SeriesDescription", "Modality")
    place = elements.raw("FrameOfReferenceUID") or posixpath.dirname(file.path).encode(errors="surrogateescape")
    digest = hashlib.blake2b(b"|".join([place, *map(elements.raw, names)]), digest_size=16).digest()
    return f"2.25.{int.from_bytes(digest)}"
