"""The dataset.json of a Decathlon or nnU-Net task, which names its classes and its channels."""

import json
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

from imaging_io import storage
from imaging_io.errors import UsageError

_LONGEST_JSON = 64 << 20


class TaskFile(NamedTuple):
    value_names: Mapping[int, str] = {}  # of label maps
    channel_names: tuple[str, ...] = ()


def read_task_file(folder: str) -> TaskFile:
    """The one in or above a folder of scans or label maps. Empty where there is none."""
    paths = (storage.join(one, "dataset.json") for one in (folder, posixpath.dirname(folder)))
    if (file := next(filter(None, map(storage.stat, paths)), None)) is None:
        return TaskFile()
    try:
        task = json.loads(storage.read_ranges(file.path, [(0, min(file.size, _LONGEST_JSON))])[0])
        channels = task.get("channel_names") or task.get("modality")
        return TaskFile(_value_names(task.get("labels", {})), _channel_names(channels))
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise UsageError(
            f'{file.path} cannot be read: {error}. Mend it, so that "labels" pairs each value with a name, and '
            '"modality" or "channel_names" each channel.'
        ) from None


def _value_names(labels: Mapping[str, Any]) -> dict[int, str]:
    if all(key.strip().isdecimal() and isinstance(name, str) for key, name in labels.items()):  # the Decathlon's
        names = {int(key): name for key, name in labels.items()}
    else:  # nnU-Net's, in which a list of several values is a union of classes
        listed = {name: value if isinstance(value, list) else [value] for name, value in labels.items()}
        names = {int(values[0]): name for name, values in listed.items() if len(values) == 1}
    return {value: name.strip() for value, name in names.items() if value}


def _channel_names(channels: Any) -> tuple[str, ...]:
    if not isinstance(channels, dict):  # other tools' files of this name have one word for the modality
        return ()
    return tuple(channels[key].strip() for key in sorted(channels, key=int))
