"""What a slice and a volume store besides their image, labels and tags."""

from imaging_io.manifest import Feature

_TEXT, _WHOLE = Feature("bytes"), Feature("int64")
_SERIES_FEATURES = {"study_uid": _TEXT, "series_uid": _TEXT, "stack": _WHOLE}
FEATURES = {
    "slice": {
        **_SERIES_FEATURES,
        "sop_uid": _TEXT,
        "frame": _WHOLE,
        "slice_index": _WHOLE,
        "spacing": Feature("float", (2,)),
        "image_position": Feature("float", (3,)),
    },
    "volume": {
        **_SERIES_FEATURES,
        "depth": _WHOLE,
        "spacing": Feature("float", (3,)),
        "affine": Feature("float", (16,)),
    },
}
