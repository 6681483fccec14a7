"""Keywords that a header holds within a sequence, as enhanced images hold KVP."""

import re
from collections.abc import Iterable

from imaging_io.dicom.elements import Elements

# Within a sequence, these name some other image or patient.
OWN_IDS = frozenset(("SOPInstanceUID", "SeriesInstanceUID", "AccessionNumber", "StudyInstanceUID", "PatientID"))
# Sequences that describe other images, equipment or frames, or what an anonymiser replaced.
_ABOUT_OTHERS = re.compile(
    r"Referenced|Related|Source(Image|Instance)|ConversionSource|Icon|Other|Contributing|(Original|Modified)Attributes"
    r"|(Shared|PerFrame)FunctionalGroups"
)


def find_nested(keyword: str, places: Iterable[Elements]) -> Elements | None:
    """The item that holds a value for this keyword: in the first place that has one, the least deep."""
    is_reference = keyword.startswith("Referenced")
    for place in places:
        level = [place]
        while level:
            for item in level:
                if item.text(keyword):
                    return item
            level = [
                inner
                for item in level
                for name in item.sequences()
                if not _ABOUT_OTHERS.match(name) or (is_reference and "FunctionalGroups" not in name)
                for inner in item.items(name)
            ]
    return None
