"""Boxes in a label table: a row for each, in the pixels of the source."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from imaging_io.errors import UsageError
from imaging_io.tables import cells
from imaging_io.tables.columns import Column
from imaging_io.tables.labels import LabelTable
from imaging_io.tables.words import words_of

_PREFIX = r"(?:b?box|bb|boundingbox|rect|roi|lesion|nodule|point|pixel|px|coords?|pos|position)?"
_SUFFIX = r"(?:px|pixels?|coord|coordinate|pos|position)?"
_AXIS_FIRST = re.compile(rf"{_PREFIX}([xy])(|[012]|min|max|start|end|c|center|centre){_SUFFIX}")
_AXIS_LAST = re.compile(rf"{_PREFIX}(min|max|start|end|c|center|centre|centroid)([xy]){_SUFFIX}")
_WORD = re.compile(rf"{_PREFIX}(left|top|right|bottom|w|h|width|height){_SUFFIX}")
_WHOLE_BOX = re.compile(r"(bbox|boundingbox)(es)?(coordinates|coords)?|boxes|(xy|pixel)coord(inate)?s")
_WORDS = {"left": "x min", "top": "y min", "right": "x max", "bottom": "y max", "w": "x size", "h": "y size"}
_ROLES = {"start": "min", "end": "max", "c": "centre", "center": "centre", "centroid": "centre"}
# The pairs of roles that place a box along one axis.
_CORNERS = [("min", "max"), ("0", "1"), ("1", "2"), ("", "2")]
_CORNER_AND_SIZE = [("", "size"), ("min", "size"), ("0", "size"), ("1", "size")]
_CENTRE_AND_SIZE = ("centre", "size")


class Boxes(NamedTuple):
    """Those of one image, in the table's order."""

    corners: np.ndarray  # (n, 4) float64: x0, y0, x1, y1
    classes: list[Any]  # one for each box; None without a class column


def _axis_and_role(column: str) -> tuple[str, str] | None:
    """As ("x", "min") for xmin, left or bbox_x_min."""
    name = "".join(words_of(column))
    if found := _AXIS_FIRST.fullmatch(name):
        return found[1], _ROLES.get(found[2], found[2])
    if found := _AXIS_LAST.fullmatch(name):
        return found[2], _ROLES.get(found[1], found[1])
    if found := _WORD.fullmatch(name):
        axis, role = (_WORDS.get(found[1]) or _WORDS[found[1][0]]).split()
        return axis, role
    return None


def place_columns(columns: Iterable[str]) -> list[str]:
    """Those whose names say that they hold a box or a point, and so go stale when the pixels move.

    That takes both an x and a y: a lone `height`, `left` or `y` is a body's height, a side or a target.
    """
    parsed = {name: _axis_and_role(name) for name in columns}
    is_placed = {found[0] for found in parsed.values() if found and found[1] != "size"} == {"x", "y"}
    return [name for name in parsed if (is_placed and parsed[name]) or _WHOLE_BOX.fullmatch("".join(words_of(name)))]


class BoxRows:
    """The boxes in the rows of a table, by the key's first row. A row whose four cells are empty has none."""

    def __init__(self, table: LabelTable, key_column: str, classes: Column | None) -> None:
        names = table.spec.box_columns[:4]
        if len({*table.spec.box_columns}) not in (4, 5) or len({*names}) < 4 or not {*names} <= table.text.keys():
            raise UsageError("--box_columns takes four columns, as in x0,y0,x1,y1, and may add a fifth for the class.")
        numbers = {name: _numbers(table, name) for name in names}
        is_empty = np.isnan(list(numbers.values()))
        _refuse(table, names, is_empty.sum(0) % 4 > 0, "fills only some of", "Fill or empty all four")
        (x0, x1), (y0, y1) = (_edges(numbers, axis) for axis in "xy")
        is_box = ~is_empty[0]
        remedy = "Check the order of the columns, and call those that hold a size width and height"
        _refuse(table, names, (x1 < x0) | (y1 < y0), "has a box that ends before it starts in", remedy)
        corners = np.column_stack([x0, y0, x1, y1])
        if is_box.any() and np.nanmax(list(numbers.values())) <= 1 and (corners[is_box] % 1).any():
            _refuse(table, names, is_box, "seems to hold shares of the image in", "Multiply them by its size")
        owners = table.first_rows(key_column)
        self._rows = np.flatnonzero(is_box & (owners >= 0))
        self._rows = self._rows[np.argsort(owners[self._rows], kind="stable")]
        self._owners, self._corners, self._classes = owners[self._rows], corners[self._rows], classes
        self.classes: tuple[Any, ...] = ()  # of all the boxes, sorted
        if classes is not None:
            lacks = is_box & classes.values.is_null().to_numpy(zero_copy_only=False)[classes.codes]
            _refuse(table, table.spec.box_columns[4:], lacks, "has a box but no class in", "Fill it in")
            self.classes = tuple(sorted(classes.values.take(np.unique(classes.codes[self._rows])).to_pylist()))

    def at(self, rows: np.ndarray) -> list[Boxes]:
        """The boxes of the sources that have these rows. A source with no row has no box."""
        found = []
        for span in map(slice, self._owners.searchsorted(rows), self._owners.searchsorted(rows, "right")):
            own = self._rows[span]
            classes = self._classes.at(own) if self._classes and len(own) else [None] * len(own)
            found.append(Boxes(self._corners[span], classes))
        return found


def _numbers(table: LabelTable, name: str) -> np.ndarray:
    """NaN for an empty cell."""
    column = table.text[name].without(cells.PLACEHOLDERS)
    numbers = cells.to_numbers(column.values)
    is_bad = np.isnan(numbers) & column.values.is_valid().to_numpy(zero_copy_only=False)
    if (doubtful := cells.doubtful_comma(column.values, table.origin(name).layout.delimiter)) is not None:
        is_bad[doubtful] = True
    _refuse(table, [name], is_bad[column.codes], "has no plain number in", "Write pixels as 1234.5")
    return numbers[column.codes]


def _edges(numbers: dict[str, np.ndarray], axis: str) -> tuple[np.ndarray, np.ndarray]:
    """Where the boxes start and end along one axis. Names that say nothing are taken as x0,y0,x1,y1."""
    parsed = {name: _axis_and_role(name) for name in numbers}
    if not any(parsed.values()):
        start, end = list(numbers.values())["xy".index(axis) :: 2]
        return start, end
    by_role = {found[1]: numbers[name] for name, found in parsed.items() if found and found[0] == axis}
    for roles in (*_CORNERS, *_CORNER_AND_SIZE, _CENTRE_AND_SIZE):
        if by_role.keys() == {*roles}:
            first, second = (by_role[role] for role in roles)
            start = first - second / 2 if roles == _CENTRE_AND_SIZE else first
            return start, second if roles in _CORNERS else start + second
    raise UsageError(
        f"--box_columns={','.join(numbers)} does not say whether they hold two corners, or a corner and a size. "
        "Rename them x0,y0,x1,y1 or x,y,width,height."
    )


def _refuse(table: LabelTable, names: Sequence[str], is_bad: np.ndarray, cause: str, remedy: str) -> None:
    if is_bad.any():
        raise UsageError(f"{table.where(names[0], int(is_bad.argmax()))}, {cause} {', '.join(names)}. {remedy}.")
