"""Lets pipelines be built in IPython and Jupyter."""

import sys
from typing import Any

from apache_beam import pipeline
from apache_beam.utils import interactive_utils


def keep_interactive_beam_optional() -> None:
    """Has Beam treat IPython as it does any Python, until the user imports Interactive Beam.

    Beam would import it for every transform applied in IPython, and that fails with no pandas and with pandas 3.
    """
    pipeline.is_in_ipython, pipeline.alter_label_if_ipython = _is_interactive, _alter_label


def _is_interactive() -> bool:
    is_loaded = "apache_beam.runners.interactive.interactive_environment" in sys.modules
    return is_loaded and interactive_utils.is_in_ipython()


def _alter_label(transform: Any, inputs: Any) -> None:
    if _is_interactive():
        interactive_utils.alter_label_if_ipython(transform, inputs)
