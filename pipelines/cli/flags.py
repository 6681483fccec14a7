"""Command-line flags, derived from a settings class. Needs no Beam, so --help is quick."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from imaging_io.errors import UsageError
from transforms.core.job_settings import REQUESTER_PAYS_HELP, JobSettings
from transforms.core.like import declaring_class
from transforms.core.settings import Declaration, Settings, declarations

# With the required flags, these open --help, in this order, in each job that has them.
_MOST_USED = ["labels_csv", "splits", "mpp", "sample_size", "stain", "unit", "size", "window", "encoder", "label"]
_MOST_USED += ["components", "fraction", "format", "plan_only"]
_EPILOG = (
    "Every Apache Beam option passes through, such as --runner. Exit status: 0 done; 2 bad options or input; "
    "3 finished, but too many sources failed; 1 anything else."
)


def refuse_flags(message: str) -> NoReturn:
    """In place of an argument parser's `error`, which would print all of the usage."""
    raise UsageError(f"{message[0].upper()}{message[1:]}.")


def split_flags(
    settings_class: type[Settings], argv: Sequence[str] | None, prog: str, description: str
) -> tuple[dict[str, Any], list[str]]:
    """The values of our own flags by name, and the words that are left for Beam."""
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s --input=INPUT --output=OUTPUT [options]",
        description=description,
        epilog=_EPILOG,
        allow_abbrev=False,
        add_help=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.error = refuse_flags  # type: ignore[method-assign]
    for title, members in help_groups(settings_class).items():
        group = parser.add_argument_group(title)
        for declaration in members:
            group.add_argument(f"--{declaration.name}", **_argument(declaration))
    group.add_argument("--requester_pays", nargs="?", const="true", metavar="true|false", help=REQUESTER_PAYS_HELP)
    group.add_argument("-h", "--help", action="help", help="show this text")
    ours, rest = parser.parse_known_args(_attach_values(argv, settings_class))
    if (pays := vars(ours).pop("requester_pays", None)) is not None:  # one of Beam's options, listed here for --help
        rest.append(f"--requester_pays={pays}")
    return vars(ours), rest


def help_text(declaration: Declaration) -> str:
    default = ",".join(map(str, declaration.default)) if isinstance(declaration.default, tuple) else declaration.default
    shown = not declaration.required and default is not False and default not in (None, "")
    return f"{declaration.help} (default: {default})" if shown else declaration.help


def _argument(declaration: Declaration) -> dict[str, Any]:
    argument: dict[str, Any] = {"help": help_text(declaration).replace("%", "%%")}
    if declaration.type is bool:
        return argument | {"nargs": "?", "const": "true", "metavar": "true|false"}
    name = "|".join(declaration.choices) or {int: "N", float: "NUMBER"}.get(declaration.type, "TEXT")
    name = "PATH" if declaration.path is True else name
    if declaration.is_list:  # a repeated flag adds to its list, instead of silently replacing it
        return argument | {"metavar": f"{name},...", "action": _Extend}
    return argument | {"metavar": name}


class _Extend(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, values if earlier is None else f"{earlier},{values}")


def _attach_values(argv: Sequence[str] | None, settings_class: type) -> list[str]:
    """Joins `--window -1000:400` into one word, since argparse would take the value for a flag."""
    words: list[str] = []
    for word in sys.argv[1:] if argv is None else argv:
        if word[:1] == "-" and word[1:2].isdigit() and words and words[-1][2:] in declarations(settings_class):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def help_groups(settings_class: type[Settings]) -> dict[str, list[Declaration]]:
    """By heading: the most used flags, then those of each class, from the job's own to those that all jobs share."""
    declared = declarations(settings_class)
    first = [name for name in declared if declared[name].required] + [name for name in _MOST_USED if name in declared]
    groups = {"start here": [declared[name] for name in dict.fromkeys(first)]}
    owners = {name: declaring_class(settings_class, name) for name in declared if name not in first}
    for name in sorted(owners, key=lambda name: (_is_shared(owners[name]), settings_class.__mro__.index(owners[name]))):
        groups.setdefault(f"{_topic(owners[name], declared[name])} options", []).append(declared[name])
    return dict(sorted(groups.items(), key=lambda group: group[0] == "job options"))


def _is_shared(owner: type) -> bool:
    return owner.__module__ == JobSettings.__module__


def _topic(owner: type, declaration: Declaration) -> str:
    """LabelMapSettings gives "label map"."""
    if _is_shared(owner):
        return "job" if declaration.scope == "run" else "output"
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", owner.__name__.removesuffix("Settings")).lower() or "other"
