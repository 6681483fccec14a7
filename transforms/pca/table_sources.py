"""CSV and Parquet tables as sources of features."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imaging_io.errors import UsageError
from imaging_io.names import require_column
from imaging_io.tables import cells
from imaging_io.tables.columns import names_an_id
from imaging_io.tables.layout import TableLayout, inspect_table
from imaging_io.tables.rows import TextBlock, cut_table, read_blocks
from transforms.pca.chunks import Chunk, Columns, bad_cell, is_list, is_numeric, open_parquet, stage, vector_names
from transforms.pca.settings import PCASettings

_PIECE_BYTES = 16 * 2**20
_PART_VALUES = 2**23
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean):?", re.IGNORECASE)
_NOT_A_CELL = cells.MISSING | cells.PLACEHOLDERS
# From narrow to wide.
CARRIED_TYPES = (pa.null(), pa.int64(), pa.float64(), pa.string())


class ParquetSource:
    def __init__(self, paths: Sequence[str], settings: PCASettings, asked: Sequence[str]) -> None:
        self._paths = paths
        self.notes: Sequence[str] = ()
        with open_parquet(paths[0]) as file:
            schema = file.schema_arrow
        if len(set(schema.names)) < len(schema):
            raise UsageError(f"{paths[0]} has two columns of one name. Rename one.")
        # An entry of a vector stands for the whole column.
        asked = list(dict.fromkeys(n if n in schema.names else re.sub(r"\[\d+\]$", "", n) for n in asked))
        numeric = [
            field.name
            for field in schema
            if is_numeric(field.type.value_type if is_list(field.type) else field.type)
            and not field.name.startswith("__index_level_")
        ]
        chosen, carried = _choose(schema.names, numeric, asked, settings, paths[0])
        widths = {name: self._width(schema.field(name)) for name in chosen}
        names = [one for name, width in widths.items() for one in (vector_names(name, width) if width else [name])]
        self.columns = Columns(names, widths, pa.schema(map(schema.field, carried)), settings.missing == "drop")

    def pieces(self) -> Iterator[Chunk]:
        for path in self._paths:
            with open_parquet(path) as file:
                self._check_like_first(path, file.schema_arrow)
                sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
            groups, first, rows = [], 0, 0
            for number, size in enumerate(sizes):
                groups.append(number)
                rows += size
                if rows * len(self.columns.names) >= _PART_VALUES or number == len(sizes) - 1:
                    yield Chunk(self.columns, path, rows, groups, first)
                    groups, first, rows = [], first + rows, 0

    def chunk(self, piece: Chunk, staged_path: str) -> Chunk:
        return piece

    def _width(self, field: pa.Field) -> int | None:
        """The length that most of a list column's first rows have."""
        if not is_list(field.type):
            if pa.types.is_nested(field.type):
                raise UsageError(f"Column {field.name} of {self._paths[0]} is a {field.type}. Store it as a list.")
            return None
        for path in self._paths:
            with open_parquet(path) as file:
                for batch in file.iter_batches(64, columns=[field.name], use_threads=False):
                    lengths = pc.list_value_length(batch[0])
                    if len(lengths := lengths.filter(pc.greater(lengths, 0))):
                        return int(pc.mode(lengths)[0]["mode"].as_py())
        raise UsageError(f"Column {field.name} of {self._paths[0]} holds no vector. Choose other --columns.")

    def _check_like_first(self, path: str, schema: pa.Schema) -> None:
        for name in (*self.columns.widths, *self.columns.carried.names):
            width = self.columns.widths.get(name)
            if name not in schema.names or (
                name in self.columns.widths and is_list(schema.field(name).type) != bool(width)
            ):
                raise UsageError(f"{path} has no column {name} like that of {self._paths[0]}. Give files of one table.")


class TextSource:
    def __init__(self, paths: Sequence[str], settings: PCASettings, asked: Sequence[str]) -> None:
        self._paths, self._header = paths, settings.header
        self._expected = ["id", "sample", "sample_id", *asked, *filter(None, [settings.color_by])]
        layout = inspect_table(paths[0], self._expected, settings.header)
        first = next(read_blocks(layout), None)
        if first is None:
            raise UsageError(f"{paths[0]} has a header but no rows. PCA needs at least two.")
        self.notes: Sequence[str] = ()
        if not layout.has_header and settings.header is None:
            _check_headerless(layout, first)
            self.notes = ["The table has no header, so its columns are called column_1 and so on; see --header."]
        # Below a header, a column with no name is an index that pandas or R wrote.
        unnamed = layout.unnamed if layout.has_header else ()
        numeric = [name for name in layout.columns if name not in unnamed and _is_mostly_numbers(first.cells[name])]
        names = layout.columns[: len(layout.columns) - layout.padding]
        chosen, carried = _choose(names, numeric, asked, settings, paths[0])
        schema = pa.schema((name, pa.string()) for name in carried)
        self.columns = Columns(chosen, dict.fromkeys(chosen), schema, settings.missing == "drop")

    def pieces(self) -> Iterator[TableLayout]:
        for path in self._paths:
            layout = inspect_table(path, self._expected, self._header)
            if lacking := {*self.columns.names, *self.columns.carried.names} - {*layout.columns}:
                raise UsageError(f"{path} has no column {min(lacking)}, as {self._paths[0]} has. Give one table.")
            yield from cut_table(layout, _PIECE_BYTES)

    def chunk(self, piece: TableLayout, staged_path: str) -> Chunk:
        blocks = list(read_blocks(piece, self.columns.names))
        if not blocks:
            return Chunk(self.columns, staged_path, 0)
        _check_last_row(piece, blocks)
        numbers = {name: self._column(piece, blocks, name) for name in self.columns.names}
        texts = (name for name in self.columns.carried.names if name not in numbers)
        carried = {name: pa.concat_arrays([block.cells[name] for block in blocks]) for name in texts}
        fits = {name: _narrowest_type(name, column, piece.delimiter) for name, column in carried.items()}
        fits |= {name: pa.float64() for name in self.columns.carried.names if name in numbers}
        return Chunk(self.columns, staged_path, stage(staged_path, pa.table(numbers | carried)), fits=fits)

    def _column(self, layout: TableLayout, blocks: Sequence[TextBlock], name: str) -> np.ndarray:
        if all(block.cells[name].type == pa.float64() for block in blocks):
            return np.concatenate([block.cells[name] for block in blocks])
        # All blocks together: whether a comma is a decimal mark depends on the column's other cells.
        text = pa.concat_arrays([block.cells[name].cast(pa.string()) for block in blocks])
        return self._numbers(layout, text, np.concatenate([block.rows for block in blocks]), name)

    def _numbers(self, layout: TableLayout, text: pa.Array, rows: np.ndarray, name: str) -> np.ndarray:
        numbers = cells.to_numbers(text)
        bad = np.isnan(numbers)
        if (doubtful := cells.doubtful_comma(text.filter(~bad) if bad.any() else text, layout.delimiter)) is not None:
            raise UsageError(
                f"{layout.path}, row {rows[~bad][doubtful]}, column {name}: the cell has a comma that may or "
                "may not be a decimal mark. Write numbers as 1234.5."
            )
        if bad.any() and not self.columns.drop_missing:
            cell = text[bad.argmax()].as_py()
            shown = "" if names_an_id(name) else f"({cell[:40]!r}) "
            cause = "is missing" if cells.is_missing(cell) else f"{shown}is not a finite number"
            raise bad_cell(f"{layout.path}, row {rows[bad.argmax()]}, column {name}", cause)
        return numbers


def as_type(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """A carried column in the type that the whole table's cells take."""
    if column.type == kind:
        return column
    if column.type != pa.string():
        return column.cast(kind)
    present = pc.if_else(cells.among(column, cells.MISSING), None, column)
    return pc.replace_substring(present, ",", ".").cast(kind)


def _choose(
    names: Sequence[str], numeric: Sequence[str], asked: Sequence[str], settings: PCASettings, path: str
) -> tuple[list[str], list[str]]:
    """The feature columns, and those carried to the scores."""
    color_by = settings.color_by and require_column(settings.color_by, names, "--color_by", path)
    flag = "--model" if settings.model else "--columns"
    chosen = [require_column(name, names, flag, path) for name in asked] or [n for n in numeric if n != color_by]
    if not chosen:
        raise UsageError(f"{path} has no numeric column to analyse. Check the file, or name them with --columns.")
    features = dict.fromkeys(chosen)
    return list(features), [name for name in names if name not in features or name == color_by]


def _is_mostly_numbers(text: pa.Array) -> bool:
    """Mostly, so that one stray word gets an error and does not cost its column."""
    numbers = np.count_nonzero(~np.isnan(cells.to_numbers(text)))
    if numbers < len(text):
        numbers = np.count_nonzero(cells.matches(text, r"^[-+(\x{2212}]?[\d.,'\s\x{a0}]*\d[.,]?([eE][-+]?\d+)?[-)%]?$"))
    present = len(text) - np.count_nonzero(cells.among(text, _NOT_A_CELL))
    return bool(numbers and 2 * numbers >= present)


def _check_headerless(layout: TableLayout, first: TextBlock) -> None:
    """Wavelengths or years make a header that looks like a row."""
    numbers = cells.to_numbers(pa.concat_arrays([column[:1] for column in first.cells.columns]))
    steps = np.diff(numbers[~np.isnan(numbers)])
    if len(steps) > 1 and ((steps > 0).all() or (steps < 0).all()) and (len(steps) > 7 or np.ptp(steps) == 0):
        raise UsageError(
            f"The first row of {layout.path} may be data, or a header of numbers. Pass --header=true or --header=false."
        )


def _check_last_row(layout: TableLayout, blocks: Sequence[TextBlock]) -> None:
    """A spreadsheet's totals would outweigh all real rows."""
    for name, word in blocks[-1].cells[-1:].to_pylist()[0].items():
        is_total = isinstance(word, str) and _TOTAL.fullmatch(word)
        if is_total and sum(block.cells[name].to_pylist().count(word) for block in blocks) == 1:
            raise UsageError(
                f"{layout.path}, row {blocks[-1].rows[-1]}, says {word!r}, so it seems to sum up the others. Delete it."
            )


def _narrowest_type(name: str, text: pa.Array, delimiter: str) -> pa.DataType:
    present = text.filter(~cells.among(text, cells.MISSING))
    if not len(present):
        return pa.null()
    if cells.matches(present, r"^(0|-?[1-9]\d{0,17})$").all():
        return pa.int64()
    plain = cells.matches(present, r"^-?(0|[1-9]\d{0,14})([.,]\d+)?([eE][-+]?\d+)?$").all()
    is_float = plain and not names_an_id(name) and cells.doubtful_comma(present, delimiter) is None
    return pa.float64() if is_float else pa.string()
