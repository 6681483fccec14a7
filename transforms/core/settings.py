"""How a setting is declared. Its flag, help, Flex parameter and entry in dataset.json all derive from that.

Imports nothing heavy, and neither may the modules that declare settings, so that --help answers at once.
"""

import dataclasses
import difflib
import functools
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Literal

from imaging_io import storage
from imaging_io.errors import UsageError
from transforms.core.like import with_recipe

# records: shapes the records, so a change never mixes with old shards and `append` refuses it.
# remedy: shapes them too, but mends or selects sources, so `append` allows a change.
# run: says only how and where the job runs.
Scope = Literal["records", "remedy", "run"]


def setting(
    default: Any = MISSING,
    *,
    help: str,
    scope: Scope = "records",
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    split: Callable[[str], list[str]] | None = None,
    path: bool | tuple[str, ...] = False,
) -> Any:
    """A field of a Settings class. Its annotation gives the type: str, int, float, bool, a Literal, or a tuple.

    A tuple is given as comma-separated text, unless `split` cuts it otherwise. A `path` names a file or folder,
    unless it is one of the words given there.
    """
    bounds = {"minimum": minimum, "above": above, "maximum": maximum}
    metadata = {"help": help, "scope": scope, "split": split, "path": path, **bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Declaration:
    """One setting as declared."""

    name: str
    type: type
    choices: tuple[str, ...]
    is_list: bool
    optional: bool
    default: Any
    help: str
    scope: Scope
    split: Callable[[str], list[str]] | None
    path: bool | tuple[str, ...]
    minimum: float | None
    above: float | None
    maximum: float | None

    @property
    def required(self) -> bool:
        return self.default is MISSING

    def convert(self, value: Any) -> Any:
        """The typed and checked value, from a flag's text or from a Python value."""
        if value is None and (self.optional or self.is_list):
            return None if self.optional else ()
        if not self.is_list:
            return self._convert_one(value)
        if isinstance(value, str):
            value = self.split(value) if self.split else [item.strip() for item in value.split(",")]
        elif isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        elif not isinstance(value, list | tuple):
            value = [value]
        return tuple(self._convert_one(item) for item in value if item != "")

    def is_path(self, text: str | None) -> bool:
        return bool(text and self.path) and (self.path is True or text not in (self.path or ()))

    def _convert_one(self, value: Any) -> Any:
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if self.type is bool or self.choices:
            choices = self.choices or ("true", "false")
            if text.lower() not in choices:
                raise self._refusal(value, f"one of {', '.join(choices)}")
            return text.lower() if self.choices else text.lower() == "true"
        if self.type is str:  # a path is made absolute, since a worker may run in another folder
            return storage.absolute(text) if self.is_path(text) and not self.is_list else text
        try:
            number = self.type(text)
        except ValueError:
            raise self._refusal(value, "a whole number" if self.type is int else "a number") from None
        if not math.isfinite(number):
            raise self._refusal(value, "a finite number")
        if self.minimum is not None and number < self.minimum:
            raise self._refusal(value, f"at least {self.minimum:g}")
        if self.above is not None and number <= self.above:
            raise self._refusal(value, f"above {self.above:g}")
        if self.maximum is not None and number > self.maximum:
            raise self._refusal(value, f"at most {self.maximum:g}")
        return number

    def _refusal(self, value: Any, expected: str) -> UsageError:
        return UsageError(f"--{self.name} must be {expected}, not {value!r}.")


@functools.cache
def declarations(settings_class: type) -> dict[str, Declaration]:
    found = {}
    for field in dataclasses.fields(settings_class):
        kind: Any = field.type
        optional = typing.get_origin(kind) in (typing.Union, types.UnionType)
        kind = typing.get_args(kind)[0] if optional else kind
        is_list = typing.get_origin(kind) is tuple
        kind = typing.get_args(kind)[0] if is_list else kind
        choices = typing.get_args(kind)
        found[field.name] = Declaration(
            field.name, str if choices else kind, choices, is_list, optional, field.default, **field.metadata
        )
    return found


def suggestion(word: str, known: typing.Iterable[str], prefix: str = "") -> str:
    """' Did you mean ...?' for the nearest known word, or nothing."""
    return "".join(f" Did you mean {prefix}{match}?" for match in difflib.get_close_matches(word, list(known), n=1))


class _ResolvesDefaults(type):
    def __call__(cls: Any, **given: Any) -> Any:
        declared = declarations(cls)
        for name in given.keys() - declared.keys():
            raise UsageError(f"There is no setting {name}.{suggestion(name, declared)}")
        given = {name: declared[name].convert(value) for name, value in given.items()}
        for name, declaration in declared.items():
            if declaration.required and given.get(name) in (None, "", ()):
                raise UsageError(f"--{name} is required: {declaration.help}.")
        # dataclasses.replace gives every setting. It says nothing of what the user gave, and may run on a worker.
        is_copy = len(given) == len(declared)
        chosen = with_recipe(cls, declared, given) if given.get("like") and not is_copy else given
        implied = {name: declared[name].convert(value) for name, value in cls.implied(chosen).items()}
        settings = super().__call__(**(implied | chosen))
        object.__setattr__(settings, "given", frozenset(() if is_copy else given))
        settings.check()
        return settings


@dataclass(frozen=True, kw_only=True)
class Settings(metaclass=_ResolvesDefaults):
    """Base of every group of settings. Takes flags' text or Python values, and rejects bad ones."""

    given: ClassVar[frozenset[str]]  # of each instance: the names that were passed, even with their default values

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults that depend on what was given, such as a preset's values. A given value beats them."""
        return {}

    def declared(self) -> dict[str, Declaration]:
        return declarations(type(self))

    def check(self) -> None:
        """Raises UsageError for values that do not go together. Overrides call super()."""

    def paths(self) -> list[str]:
        """Every file or folder that the settings name."""
        values = ((found, getattr(self, name)) for name, found in self.declared().items() if found.path)
        return [one for found, value in values for one in (value if found.is_list else [value]) if found.is_path(one)]

    def values(self, *scopes: Scope) -> dict[str, Any]:
        """The settings of these scopes (all, if none is named), as JSON would return them."""
        chosen = (name for name, found in self.declared().items() if not scopes or found.scope in scopes)
        return {name: list(v) if isinstance(v := getattr(self, name), tuple) else v for name in chosen}
