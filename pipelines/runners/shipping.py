"""Packs the running copy of Microtome as a wheel for remote workers, from a checkout and an installed package alike.

An installed package has no setup.py to build from, and workers must run the very code that built the graph.
"""

import base64
import hashlib
import importlib.metadata
import tomllib
import zipfile
from collections.abc import Collection
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from transforms.core.run import PACKAGES

NAME = "microtome"
ROOT = Path(__file__).resolve().parents[2]


def build_wheel(folder: Path, extras: Collection[str] = (), *, pin: bool) -> Path:
    """With `pin`, workers install this machine's versions of the codecs, and so write the same bytes."""
    version, requirements = _project(extras)
    requirements = _pinned(requirements) if pin else requirements
    metadata = ["Metadata-Version: 2.1", f"Name: {NAME}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    wheel = ["Wheel-Version: 1.0", f"Generator: {NAME}", "Root-Is-Purelib: true", "Tag: py3-none-any"]

    info = f"{NAME}-{version}.dist-info"
    files = _package_files() | {f"{info}/METADATA": _lines(metadata), f"{info}/WHEEL": _lines(wheel)}
    files[f"{NAME}_shipped.py"] = Path(__file__).with_name("shipped_first.py").read_bytes()
    files[f"{NAME}_shipped.pth"] = _lines([f"import {NAME}_shipped"])  # Python runs such a line at start-up
    record = [f"{name},sha256={_digest(data)},{len(data)}" for name, data in files.items()]
    files[f"{info}/RECORD"] = _lines([*record, f"{info}/RECORD,,"])

    path = folder / f"{NAME}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def _project(extras: Collection[str]) -> tuple[str, list[Requirement]]:
    """The version, and what it needs on a worker with these extras."""
    checkout = ROOT / "pyproject.toml"
    project = tomllib.loads(checkout.read_text()).get("project", {}) if checkout.is_file() else {}
    if project.get("name") == NAME:
        of_extras = (line for extra in extras for line in project["optional-dependencies"][extra])
        return project["version"], list(map(Requirement, [*project["dependencies"], *of_extras]))
    requirements = []
    for found in map(Requirement, importlib.metadata.requires(NAME) or []):
        if any(str(found.marker) == f'extra == "{extra}"' for extra in extras):
            found.marker = None
        if "extra" not in str(found.marker):
            requirements.append(found)
    return importlib.metadata.version(NAME), requirements


def _pinned(requirements: list[Requirement]) -> list[Requirement]:
    # Beam's image has fitted Beam's own dependencies to its cloud clients, so those stay as they are.
    of_beam = [Requirement(line) for line in importlib.metadata.requires("apache-beam") or []]
    free = {canonicalize_name(found.name) for found in of_beam if "extra" not in str(found.marker)}
    # Reversed, so that the copy that Python would import wins.
    installed = {
        canonicalize_name(d.name): d.version for d in reversed([*importlib.metadata.distributions()]) if d.name
    }
    return [
        Requirement(f"{name}[{','.join(requirement.extras)}]=={installed[name].partition('+')[0]}")
        if (name := canonicalize_name(requirement.name)) in installed.keys() - free and not requirement.marker
        else requirement
        for requirement in requirements
    ]


def _package_files() -> dict[str, bytes]:
    paths = sorted(path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*"))
    kept = (path for path in paths if path.suffix in (".py", ".html", ".css", ".typed"))
    return {path.as_posix(): (ROOT / path).read_bytes() for path in kept}


def _lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
