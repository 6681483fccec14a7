"""What the flags ask of a label table, and the columns that they name."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from imaging_io.errors import UsageError
from imaging_io.names import find_column, loose, require_column
from imaging_io.tables.files import open_tables
from imaging_io.tables.layout import TableLayout
from imaging_io.tables.rows import TableFile

ROW_NUMBER = "row_number"
# A first row with one of these is a header, whatever else it holds.
_USUAL_KEYS = ("id", "slide", "slide_id", "file", "filename", "image_id", "patient", "patient_id", "case_id")


@dataclass(frozen=True)
class LabelSpec:
    """How to read a label table; the fields are the flags of like names."""

    paths: tuple[str, ...]  # several tables are joined into one
    key: str | None = None  # a column, or several with commas between them
    columns: tuple[tuple[str, str], ...] = ()  # (feature, column)
    text_columns: tuple[str, ...] = ()
    na_values: tuple[str, ...] = ()
    group_by: str | None = None
    stratify: tuple[str, ...] = ()
    # Without `columns`, a column is left out if its values look private. These two overrule that, either way.
    wanted: tuple[str, ...] = ()  # always stored: what thinning goes by, and on append the dataset's labels
    withheld: tuple[str, ...] = ()  # never stored: on append, the columns that the dataset left out
    sheets: tuple[str, ...] = ()
    encodings: tuple[str, ...] = ()
    zero: bool = False  # --unlabelled=zero
    box_columns: tuple[str, ...] = ()  # four for a box's place, and perhaps a fifth for its class
    moves_pixels: bool = False  # so columns that hold a place in the source are not stored unasked
    key_columns: tuple[str, ...] = ()  # set by `resolve_names`

    @property
    def path(self) -> str:
        """What messages call the table."""
        return " joined with ".join(self.paths)


def resolve_names(spec: LabelSpec) -> tuple[LabelSpec, list[TableFile]]:
    """The opened files, and the spec with its columns spelled as they spell them."""
    listed, keys = (column for _, column in spec.columns), [spec.key, *spec.key.split(",")] if spec.key else []
    expected = [*_USUAL_KEYS, *listed, *keys, *spec.stratify, *spec.box_columns]
    files = open_tables(spec.paths, spec.sheets, spec.encodings, expected)
    try:
        return _resolved(spec, files)
    except UsageError as error:
        raise UsageError(" ".join([str(error), *(note for file in files for note in file.notes)])) from None


def _resolved(spec: LabelSpec, files: list[TableFile]) -> tuple[LabelSpec, list[TableFile]]:
    listed, keys = [column for _, column in spec.columns], (spec.key or "").split(",")
    by_row_number = loose(spec.key or "") == loose(ROW_NUMBER)
    if len(files) > 1:
        _check_joinable(files, by_row_number)
    elif not files[0].layout.has_header:
        files = [files[0]._replace(layout=_named(files[0].layout, listed))]
        if all(feature == column for feature, column in spec.columns) and not by_row_number:
            spec = replace(spec, columns=())  # the flag only named the columns, so ids still stay out
    columns = _column_names([file.layout for file in files])

    def spelled(names: Sequence[str], flag: str) -> tuple[str, ...]:
        return tuple(require_column(name.strip(), columns, flag, spec.path) for name in names)

    def column_of(feature: str) -> str:
        return find_column(name := dict(spec.columns).get(feature, feature), columns) or name

    if by_row_number or not spec.key:
        key_columns: tuple[str, ...] = (ROW_NUMBER,) if spec.key else ()
    else:
        key_columns = spelled([spec.key] if find_column(spec.key, columns) else keys, "--label_key")
    group_by = column_of(spec.group_by or "")
    resolved = replace(
        spec,
        key=",".join(key_columns) or None,
        key_columns=key_columns,
        columns=tuple((feature, spelled([column], "--label_columns")[0]) for feature, column in spec.columns),
        text_columns=spelled(spec.text_columns, "--text_columns"),
        box_columns=spelled(spec.box_columns, "--box_columns"),
        group_by=group_by if group_by in columns else None,  # None for slide, study or series
        stratify=tuple(map(column_of, spec.stratify)),  # repack may find one among the dataset's features instead
    )
    return resolved, files


def _column_names(layouts: Sequence[TableLayout]) -> Collection[str]:
    """Of the joined table. A shared column is spelled as the first table spells it."""
    names = list(layouts[0].columns)
    for layout in layouts[1:]:
        names += [name for name in layout.columns if name not in layout.unnamed and not find_column(name, names)]
    return names


def _check_joinable(files: Sequence[TableFile], by_row_number: bool) -> None:
    if by_row_number:
        raise UsageError("--label_key=row_number takes one table. Give one, or add a column of ids.")
    for file in files:
        if not file.layout.has_header:
            raise UsageError(f"{file.layout.path} seems to have no header, which joining tables needs. Add one.")


def _named(layout: TableLayout, listed: Sequence[str]) -> TableLayout:
    """The layout of a table with no header, whose columns --label_columns names."""
    names = tuple(dict.fromkeys(listed))
    if not len(layout.columns) - layout.padding <= len(names) <= len(layout.columns):
        raise UsageError(
            f"{layout.path} seems to have no header, since its first row looks like the others. Add one, or name all "
            f"{len(layout.columns) - layout.padding} of its columns in order with --label_columns."
        )
    padding = layout.columns[len(names) :]
    return replace(layout, columns=names + padding, unnamed=frozenset(padding))
