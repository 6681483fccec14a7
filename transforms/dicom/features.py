"""What a slice and a volume store besides their image, labels and tags."""

from imaging_io.dataset.manifest import Feature
from transforms.volumes.features import PLACE_FEATURES, SERIES_FEATURES

_SERIES = {"study_uid": Feature("bytes"), **SERIES_FEATURES}
FEATURES = {
    "slice": {**_SERIES, "sop_uid": Feature("bytes"), "frame": Feature("int64"), **PLACE_FEATURES["slice"]},
    "volume": {**_SERIES, **PLACE_FEATURES["volume"]},
}
