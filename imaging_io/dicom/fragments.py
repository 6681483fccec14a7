"""The items in which compressed pixel data lies (PS3.5 A.4), in CT and in whole-slide files alike."""

import struct

ITEM = b"\xfe\xff\x00\xe0"


def split_fragments(data: bytes | memoryview) -> list[memoryview]:
    """The contents of the items that `data` starts with. Raises EOFError where one is cut."""
    fragments, at, view = [], 0, memoryview(data)
    while data[at : at + 4] == ITEM and at + 8 <= len(data):
        (length,) = struct.unpack_from("<L", data, at + 4)
        at += 8 + length
        if at > len(data):
            raise EOFError("A frame is cut short")
        fragments.append(view[at - length : at])
    return fragments
