"""Imports point one way, those inside functions and for type checkers too."""

import ast
import functools
import graphlib

import pytest

from tests.commands import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("pipelines", "transforms", "imaging_io")
    for path in (ROOT / package).rglob("*.py")
}
SHARED = [f"transforms.{name}" for name in ("kernels", "core", "output", "cohort", "volumes", "embed")]


def imports(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{one.name}") in FILES else node.module for one in node.names)


@functools.cache
def graph(depth):
    """Between modules, or between the folders at that depth."""
    found = {}
    for module in FILES:
        name, *others = (".".join(one.split(".")[:depth]) for one in (module, *imports(module)) if one in FILES)
        found.setdefault(name, set()).update(set(others) - {name})
    return found


@pytest.mark.parametrize("depth", [1, 2, None])
def test_there_is_no_cycle(depth):
    assert len(list(graphlib.TopologicalSorter(graph(depth)).static_order())) >= 3


@pytest.mark.parametrize("folder", SHARED)
def test_shared_code_imports_only_what_lies_below_it(folder):
    used = graph(2)[folder]
    assert {name for name in used if name.startswith("transforms.")} <= set(SHARED[: SHARED.index(folder)])
    assert not used & {"imaging_io.dicom", "imaging_io.slides"}
