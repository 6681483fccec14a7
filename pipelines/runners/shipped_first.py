"""Shipped as a module of its own, which a remote worker's Python imports as it starts.

An image may start its workers in a folder that holds an older Microtome, and Python would look there first.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _ShippedPackages:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name in ("pipelines", "transforms", "imaging_io")
        return PathFinder.find_spec(name, [os.path.dirname(__file__)]) if is_ours else None


sys.meta_path.insert(0, _ShippedPackages())
