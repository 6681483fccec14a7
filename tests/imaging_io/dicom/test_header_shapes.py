import io

import pytest
from pydicom import uid

from imaging_io.dicom import parsing
from imaging_io.dicom.header import Selection
from imaging_io.dicom.header_shapes import HeaderShape
from tests.dicom_files import item, noise, write_dicom

SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.JPEGLosslessSV1]
TAGS = Selection().tags


def parsed(data):
    try:
        found = parsing.read_data_set(io.BytesIO(data), len(data), TAGS)
    except Exception as error:
        return repr(error)
    return vars(found.meta), vars(found.elements), found.syntax, found.pixel_offset, found.pixel_length


def walked(data):
    """With no shape known."""
    parsing._recent_shapes.cache_clear()
    return parsed(data)


def header(path, syntax=SYNTAXES[0], **elements):
    write_dicom(path, noise(), syntax, ReferencedImageSequence=[item(ReferencedSOPInstanceUID="1.2.3")], **elements)
    return path.read_bytes()


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_known_shape_gives_what_a_walk_gives_whichever_byte_is_changed_or_last(syntax, tmp_path):
    whole = header(tmp_path / "a.dcm", syntax)
    for at in range(128, walked(whole)[3] + 8):
        for data in (whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :], whole[:at]):
            expected = walked(data)
            walked(whole)
            assert parsed(data) == expected, at


def test_the_next_file_of_a_series_is_not_walked_and_has_its_own_values(tmp_path, monkeypatch):
    first, second = (header(tmp_path / "a.dcm", SOPInstanceUID=f"1.2.{n}", z=n) for n in (1, 2))
    expected = walked(second)
    assert walked(first) != expected
    monkeypatch.delattr(HeaderShape, "__init__")  # a walk would now fail
    assert parsed(second) == expected


@pytest.mark.parametrize("length", range(parsing._READ_BYTES - 700, parsing._READ_BYTES + 1, 50))
def test_a_header_about_as_long_as_the_first_read_is_the_same_the_second_time(length, tmp_path):
    data = header(tmp_path / "a.dcm", TextValue="x" * length)
    assert walked(data) == parsed(data) and parsed(data)[4] == 512
