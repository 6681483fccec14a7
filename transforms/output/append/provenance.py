"""What makes a dataset's pixels besides its settings, so that an append never mixes two kinds."""

import hashlib
import pickle
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.storage.probes import crc32c
from transforms.core.dispatch import DecodeUnits
from transforms.core.map_samples import MapSamples
from transforms.core.run import Run
from transforms.core.settings import Settings

# Raise a kind's number in any release that changes its pixels, or which records there are, under the same settings.
PIXEL_VERSIONS = {"slides": 2, "dicom": 2}

_OUR_PACKAGES = ("transforms", "imaging_io", "pipelines")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def describe_pixels(run: Run, written: beam.PCollection) -> dict[str, Any]:
    """For dataset.json. `written` is what the writer gives."""
    steps = list(_steps_before(written))[::-1][:-1]  # less the writer
    pixels = {"version": PIXEL_VERSIONS[run.settings.kind], "steps": [name for name, _ in steps]}
    if (own := [code for _, code in steps if code is not None]) and not run.settings.recipe_version:
        pixels["own_code"] = _code_digest(own)
    if any(path == getattr(run.settings, "stain_target", None) for path in run.settings.paths()):
        pixels["stain_target"] = crc32c(storage.read_bytes(run.settings.stain_target))
    return pixels


def check_same_pixels(stored: Mapping[str, Any], now: Mapping[str, Any], folder: str) -> None:
    """Refuses to append pixels of another kind."""
    if stored["version"] != now["version"]:
        cause = (
            "was made by a release of Microtome that gives other pixels (CHANGELOG.md says which). Append with that "
            "release"
        )
    elif stored["steps"] != now["steps"]:
        was, is_now = (" | ".join(pixels["steps"]) or "none" for pixels in (stored, now))
        cause = f"was made by the steps {was}, but this pipeline has {is_now}. Restore them"
    elif stored.get("stain_target") != now.get("stain_target"):
        cause = "was normalised to another image than --stain_target holds now. Restore that image"
    elif stored.get("own_code") != now.get("own_code") or "" in (stored.get("own_code"), now.get("own_code")):
        cause = (
            "was made by a step of your own that has changed, or cannot be compared, and has no recipe_version to "
            "vouch for it. Restore the step"
        )
    else:
        return
    raise UsageError(f"{folder} {cause}, use another --output, or build it anew with --mode=overwrite.")


def _steps_before(batches: beam.PCollection) -> Iterator[tuple[str, Any]]:
    """From last to first, back to the decoding: each step's name, and its code if it is the user's own."""
    while isinstance(batches, beam.PCollection):
        applied = ours = batches.producer
        while ours and not type(ours.transform).__module__.startswith(tuple(f"{name}." for name in _OUR_PACKAGES)):
            ours = ours.parent
        if ours and any(isinstance(outer.transform, DecodeUnits) for outer in _enclosing(ours)):
            return
        step = (ours or applied).transform
        if ours is None:
            yield "own step", [getattr(step, name, None) for name in ("fn", "args", "kwargs")]
        else:
            yield ("own step", step) if isinstance(step, MapSamples) else (type(step).__name__, None)
        batches = next(iter((ours or applied).inputs), None)


def _enclosing(applied: Any) -> Iterator[Any]:
    while applied:
        yield applied
        applied = applied.parent


def _code_digest(steps: list[Any]) -> str:
    """Of the steps' code and all that it refers to. Empty where that includes what cannot be pickled."""
    digest = hashlib.blake2b(digest_size=10)
    try:
        _CodePickler(types.SimpleNamespace(write=digest.update)).dump(steps)
    except Exception:
        return ""
    return digest.hexdigest()


class _CodePickler(pickle.Pickler):
    """Writes the user's own functions, classes and modules out in full, where pickle would give only their names."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # or the bytes would depend on which equal values are also one object
        self._seen: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, Settings):
            return value.values("records")
        if isinstance(value, MapSamples):
            return [value.fn]
        if isinstance(value, property | staticmethod | classmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        if not isinstance(value, types.FunctionType | types.ModuleType | type):
            return None
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return [value.__name__, _inner_parts(value) if is_new else None]


def _inner_parts(value: Any) -> Any:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    is_own = module is None or _is_own(module)
    if not isinstance(value, types.FunctionType):
        members = {name: member for name, member in vars(value).items() if not name.startswith("_") or callable(member)}
        return [members, getattr(value, "__bases__", ())] if is_own else None
    enclosed = [cell.cell_contents for cell in value.__closure__ or ()]  # a library's wrapper may hold the user's code
    if not is_own:
        return enclosed
    used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
    return [value.__code__, value.__defaults__, value.__kwdefaults__, enclosed, used]


def _is_own(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    is_ours = module.__name__.partition(".")[0] in _OUR_PACKAGES
    return module.__name__ == "__main__" or not (file is None or is_ours or file.startswith(_LIBRARY_FOLDERS))


def _names(code: types.CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant))
    return [*code.co_names, *inner]
