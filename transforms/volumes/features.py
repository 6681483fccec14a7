"""What a slice and a volume store of their place, whatever their reader."""

from imaging_io.dataset.manifest import Feature

_WHOLE, _AFFINE = Feature("int64"), Feature("float", (16,))
SERIES_FEATURES = {"series_uid": Feature("bytes"), "stack": _WHOLE}
PLACE_FEATURES = {
    "slice": {
        "slice_index": _WHOLE,
        "spacing": Feature("float", (2,)),
        "image_position": Feature("float", (3,)),
        "affine": _AFFINE,
    },
    "volume": {
        "depth": _WHOLE,
        "spacing": Feature("float", (3,)),
        "affine": _AFFINE,
        "slice_axis": _WHOLE,
        "filled_planes": _WHOLE,
    },
}
PATCH_CORNER = "patch_corner"  # the plane, row and column of a patch's first voxel in the resized volume
CHANNEL_NAMES = "channel_names"  # a fact of a dataset in which `stack` numbers the channels of each case
