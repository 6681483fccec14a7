"""Beam's own options, from the flags that are not ours."""

import functools
from collections.abc import Sequence
from typing import Any

from apache_beam.options import pipeline_options
from apache_beam.options.pipeline_options import PipelineOptions

from imaging_io.errors import UsageError
from pipelines.cli.flags import refuse_flags
from transforms.core import bucket_options  # noqa: F401 (Beam finds its options by their class)
from transforms.core.settings import suggestion


class _Options(PipelineOptions):
    """Keeps its views. Beam asks for some 400 while it builds a graph, and would parse the flags anew for each."""

    def view_as(self, cls: type) -> Any:
        return _view(self, cls)


_view = functools.lru_cache(maxsize=64)(PipelineOptions.view_as)


def beam_options(flags: Sequence[str] = (), known: Sequence[str] = ()) -> PipelineOptions:
    """Beam itself would let a misspelt flag pass with a warning. `known` has our own flags, to suggest."""
    if flags:
        _check_flags(flags, known)
    return _Options(list(flags))


def _check_flags(flags: Sequence[str], known: Sequence[str]) -> None:
    parser = pipeline_options._BeamArgumentParser(allow_abbrev=False, add_help=False, conflict_handler="resolve")
    parser.error = refuse_flags
    for options_class in PipelineOptions.__subclasses__():
        options_class._add_argparse_args(parser)
    for word in parser.parse_known_args(flags)[1]:
        if not word.startswith("-"):
            raise UsageError(f"Unexpected argument {word!r}. Separate a list with commas, and put a glob in quotes.")
        name = word.lstrip("-").partition("=")[0]
        beams = (flag.lstrip("-") for flag in parser._option_string_actions)
        hint = suggestion(name, known, "--") or suggestion(name, beams, "--")
        raise UsageError(f"There is no flag {word.partition('=')[0]}.{hint}")
