"""What makes a dataset's pixels besides its settings, so that an append never mixes two kinds."""

import hashlib
import pickle
import sys
import sysconfig
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transforms.core.chain import Chain
from transforms.core.run import PACKAGES, Run
from transforms.core.settings import Settings

# Raise a kind's number in any release that changes its pixels, or which records there are, under the same settings.
PIXEL_VERSIONS = {"slides": 2, "dicom": 2, "nifti": 1}

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


class Provenance(NamedTuple):
    """For dataset.json."""

    settings: Mapping[str, Any]  # those that were applied
    steps: Sequence[str]
    pixels: Mapping[str, Any]


def describe_pixels(run: Run, chain: Chain) -> dict[str, Any]:
    pixels: dict[str, Any] = {"version": PIXEL_VERSIONS[run.settings.kind]}
    if (own := chain.own_code()) and not run.settings.recipe_version:
        pixels["own_code"] = _code_digest(own)
    for step in chain.steps:
        pixels |= step.recipe()
    return pixels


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
    is_ours = module.__name__.partition(".")[0] in PACKAGES
    return module.__name__ == "__main__" or not (file is None or is_ours or file.startswith(_LIBRARY_FOLDERS))


def _names(code: types.CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant))
    return [*code.co_names, *inner]
