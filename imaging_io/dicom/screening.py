"""Images that are no plain scans, and would pollute a training set."""

import functools
import re
from collections.abc import Collection, Sequence

from imaging_io.dicom.elements import Elements
from imaging_io.dicom.frames import Frame
from imaging_io.errors import SourceError

_TOMOGRAPHIC = ("CT", "MR", "PT")
_SECONDARY_CAPTURE = re.compile(r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.7(\.\d)?")
_SCREEN = r"SCREEN ?(SAVE|SHOT)|DOSE[ _]?(INFO|REPORT|RECORD)"
_SCREEN_TYPE, _SCREEN_SERIES = re.compile(rf"{_SCREEN}|PROT\b"), re.compile(rf"{_SCREEN}|PATIENT PROTOCOL")
# RescaleType names any unit but HU (PS3.3 C.8.2.1). US is "unspecified", which converters write on plain CT.
_HOUNSFIELD = re.compile(r"|H\.? ?U\.?|HOUNS.*|CT.*|US|UNSPECIFIED|UNKNOWN|NONE")
_HOUNSFIELD_CODE = re.compile(r"\[?hnsf'?U\]?|HU", re.IGNORECASE)
# Terms of ImageType and FrameType: multi-energy maps (PS3.3 C.8.2.1.1.1) and calculated ones (C.8.16.1.4).
_MAP = re.compile(
    r"\b(MAT_(SPECIFIC|FRACTIONAL|MODIFIED|VALUE_BASED)|EFF_ATOMIC_NUM|ELECTRON_DENSITY|R?CB[FV]|MTT|TTP|TMAX"
    r"|SUBTRACTION|DIVISION|MULTIPLICATION|STD_DEVIATION|T_TEST|Z_SCORE)\b"
)
_MIP = r"(?<![A-Z])(MIP|MI?N[ _]?IP|MAX_IP|M(AX|IN)IMUM INTENSITY|VRT)(?![A-Z])"
# With the terms of VolumeBasedCalculationTechnique (PS3.3 C.8.16.2.1.3).
_PROJECTION = re.compile(rf"{_MIP}|\b(MAXIMUM|MINIMUM|PROJECTION IMAGE|(VOLUME|SURFACE)_RENDER)\b")
_PROJECTION_CODES = ("113078", "113079")  # maximum and minimum intensity projection (PS3.16 CID 7203)
_MONITORING_TYPE = re.compile(r"\b(MON|FLUOROSCOPY)\b")
# The whole of a name that scanners give. A diagnostic series may mention the technique in its own.
_MONITORING_SERIES = re.compile(r"((PRE[ -]?)?MONITORING|TEST ?BOLUS|SMART ?PREP( SERIES)?|LOCATOR|TRACKER)( +\d.*)?")
_MONITORING_IMAGES = 3
_A_PROJECTION = "A projection through many slices, such as a MIP."
_BOLUS_TRACKING = "Bolus tracking: one place, scanned again and again to time the contrast."


def screen_frame(
    elements: Elements, modality: str, sop_class: str, also_take: Collection[str], assumes_rescale: bool
) -> SourceError | None:
    """Why to skip a frame with these elements, if it is no plain scan."""
    terms = b"\\".join(map(elements.raw, ("ImageType", "FrameType", "VolumeBasedCalculationTechnique")))
    series = elements.raw("SeriesDescription")
    kinds = _named_kinds(modality, terms, series, elements.raw("RescaleType"))
    if modality in _TOMOGRAPHIC:
        # Radiographs are often exported as secondary captures. On a scanner, those are mostly screens.
        if _SECONDARY_CAPTURE.fullmatch(sop_class) and not _is_slice(
            elements, modality == "CT" and not assumes_rescale
        ):
            return _skipped("secondary_capture", "A secondary capture with no slice's geometry or units: a screen.")
        if b"DERIVED" in terms and _is_derived_by_projection(elements):
            kinds = kinds | {"projection": _A_PROJECTION}
    if modality == "CT" and (units := _mapped_units(elements)) and not any(map(_HOUNSFIELD_CODE.fullmatch, units)):
        kinds = kinds | {"not_hounsfield": f"A map in {units[0][:16]}, not in Hounsfield units."}
    for reason, detail in kinds.items():
        if reason not in also_take:
            return _skipped(reason, detail)
    return None


@functools.lru_cache(maxsize=256)  # these values repeat throughout a series
def _named_kinds(modality: str, *values: bytes) -> dict[str, str]:
    """Each reason to skip that the header's words give, with its sentence."""
    terms, series, unit = (value.decode("latin-1").strip("\0 ").upper() for value in values)
    is_ct, kinds = modality == "CT", {}
    if "LOCALIZER" in terms:
        kinds["localizer"] = "A localizer (scout view)."
    if _SCREEN_TYPE.search(terms):
        kinds["secondary_capture"] = "A secondary capture, such as a dose screen."
    if "MOSAIC" in terms:
        kinds["mosaic"] = "A mosaic: many slices side by side in one image. Unpack it first, as dcm2niix does."
    if is_ct and not _HOUNSFIELD.fullmatch(unit):
        kinds["not_hounsfield"] = f"A map in {unit[:16]}, not in Hounsfield units."
    elif is_ct and (term := _MAP.search(terms)):
        kinds["not_hounsfield"] = f"A calculated map ({term[0]}), not the attenuation of tissue."
    if modality in _TOMOGRAPHIC and _PROJECTION.search(terms):
        kinds["projection"] = _A_PROJECTION
    if is_ct and (_MONITORING_TYPE.search(terms) or _MONITORING_SERIES.fullmatch(series)):
        kinds["bolus_tracking"] = _BOLUS_TRACKING
    return kinds


def _is_slice(elements: Elements, needs_rescale: bool) -> bool:
    needed = ["ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"]
    needed += ["RescaleSlope", "RescaleIntercept"] if needs_rescale else []
    is_screen = elements.word("BitsAllocated") == 8 or _SCREEN_SERIES.search(elements.code("SeriesDescription").upper())
    return not is_screen and all(map(elements.code, needed))


def _is_derived_by_projection(elements: Elements) -> bool:
    words = f"{elements.code('SeriesDescription')} {elements.code('DerivationDescription')}".upper()
    codes = (item.code("CodeValue") for item in elements.items("DerivationCodeSequence"))
    return bool(re.search(_MIP, words)) or any(code in _PROJECTION_CODES for code in codes)


def _mapped_units(elements: Elements) -> list[str]:
    """The units of the real-world value mappings (PS3.3 C.7.6.16.2.11)."""
    mappings = elements.items("RealWorldValueMappingSequence")
    return [unit.code("CodeValue") for mapping in mappings for unit in mapping.items("MeasurementUnitsCodeSequence")]


def find_bolus_tracking(files: Sequence[Sequence[Frame]], also_take: Collection[str] = ()) -> dict[str, SourceError]:
    """Why to skip each file of a CT series that shows one place at several times, whatever its header calls it."""
    frames = [frame for frames in files for frame in frames]
    is_one_place = all(
        frame.calibration.is_ct and frame.position and frame.position == frames[0].position for frame in frames
    )
    is_repeated = is_one_place and len({(frame.phase, frame.time) for frame in frames}) >= _MONITORING_IMAGES
    if not is_repeated or "bolus_tracking" in also_take:
        return {}
    return {frame.path: _skipped("bolus_tracking", _BOLUS_TRACKING) for frame in frames}


def _skipped(reason: str, detail: str) -> SourceError:
    can_be_taken = reason in ("not_hounsfield", "projection", "bolus_tracking")
    return SourceError(reason, f"{detail} Pass --also_take={reason} to take it." if can_be_taken else detail, "skipped")
