"""Command-line flags, derived from a settings class. Needs no Beam, so --help is quick."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from imaging_io.errors import UsageError
from transforms.core.like import declaring_class
from transforms.core.settings import Declaration, Settings, declarations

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
        argument_default=argparse.SUPPRESS,
    )
    parser.error = refuse_flags  # type: ignore[method-assign]
    groups: dict[str, Any] = {}
    for declaration in declarations(settings_class).values():
        title = _topic(settings_class, declaration.name)
        groups[title] = groups.get(title) or parser.add_argument_group(title)
        groups[title].add_argument(f"--{declaration.name}", **_argument(declaration))
    ours, rest = parser.parse_known_args(_attach_values(argv, settings_class))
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


def _topic(settings_class: type, name: str) -> str:
    """The heading in --help: that of the class which first declared the setting."""
    topic = declaring_class(settings_class, name).__name__.removesuffix("Settings").lower()
    return f"{'job' if topic in ('dataset', 'scan') else topic} options"
