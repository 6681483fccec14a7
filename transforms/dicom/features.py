"""What a slice and a volume store besides their image, labels and tags."""

from imaging_io.dataset.manifest import Feature

_TEXT, _WHOLE, _AFFINE = Feature("bytes"), Feature("int64"), Feature("float", (16,))
_SERIES_FEATURES = {"study_uid": _TEXT, "series_uid": _TEXT, "stack": _WHOLE}
FEATURES = {
    "slice": {
        **_SERIES_FEATURES,
        "sop_uid": _TEXT,
        "frame": _WHOLE,
        "slice_index": _WHOLE,
        "spacing": Feature("float", (2,)),
        "image_position": Feature("float", (3,)),
        "affine": _AFFINE,
    },
    "volume": {
        **_SERIES_FEATURES,
        "depth": _WHOLE,
        "spacing": Feature("float", (3,)),
        "affine": _AFFINE,
        "slice_axis": _WHOLE,
        "filled_planes": _WHOLE,
    },
}
