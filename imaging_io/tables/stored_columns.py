"""Which columns of a label table the records store, and under which names."""

from collections.abc import Collection

from imaging_io.dataset.manifest import INDEX_COLUMNS
from imaging_io.errors import UsageError
from imaging_io.names import caseless, find_column, loose
from imaging_io.tables.boxes import place_columns
from imaging_io.tables.columns import names_an_id, names_personal_detail, names_site, names_uid
from imaging_io.tables.labels import LabelTable
from imaging_io.tables.private_values import looks_like

MAX_UNLISTED_COLUMNS = 20


class StoredColumns:
    def __init__(self, table: LabelTable, key_column: str, reserved: Collection[str]) -> None:
        """`reserved` has the names of the records' other features, which no label may take."""
        self.table = table
        self._keys = table.spec.key_columns or (key_column,)
        self.withheld: dict[str, str] = {}  # columns left out for their values, each with what they look like
        places = place_columns(table.text) if table.spec.moves_pixels else []
        self._stale = [name for name in places if name not in (*self._keys, *table.spec.box_columns)]
        self.by_feature = self._choose_columns({*map(loose, (*reserved, *INDEX_COLUMNS))})

    def notes(self, features: Collection[str]) -> list[str]:
        """Only names of columns, never their cells."""
        notes = [f"Stored labels: {', '.join(features) or 'none'}."]
        left_out = [
            f"{name} ({self.withheld.get(name, 'by its name')})"
            for name in self.table.text
            if name in self.withheld or (self._is_private_by_name(name) and name not in self._keys)
        ]
        if left_out and not self.table.spec.columns:
            notes.append(f"Left out as private: {', '.join(left_out)}. To choose yourself, pass --label_columns.")
        return notes + self._stale_notes()

    def _stale_notes(self) -> list[str]:
        notes, stored = [], [name for name in self._stale if name in self.by_feature.values()]
        if stored:
            notes.append(f"{', '.join(stored)} stay in the source's pixels, which records move; see --box_columns.")
        if not self.table.spec.columns and (left_out := [name for name in self._stale if name not in stored]):
            notes.append(
                f"Left out, since they seem to count the source's pixels, which records move: {', '.join(left_out)}. "
                "--box_columns moves the boxes of slides and DICOM slices, and --label_columns stores them as they are."
            )
        return notes

    def _choose_columns(self, reserved: set[str]) -> dict[str, str]:
        table, path = self.table, self.table.spec.path
        wanted = table.spec.columns or [(name, name) for name in self._unlisted_labels()]
        if not table.spec.columns and len(wanted) > MAX_UNLISTED_COLUMNS:
            raise UsageError(
                f"{path} has {len(wanted)} label columns, and at most {MAX_UNLISTED_COLUMNS} are stored unasked. "
                "Choose the ones that you need with --label_columns."
            )
        stored: dict[str, str] = {}
        for feature, column in wanted:
            if column in table.spec.box_columns:
                continue
            if loose(feature) in reserved and self._is_read_otherwise(column):
                continue
            if loose(feature) in reserved or caseless(feature) in map(caseless, stored):
                raise UsageError(
                    f"Column {column} of {path} cannot be stored as {feature}, since records have another feature of "
                    f"that name. Rename it, as in --label_columns=label_{loose(feature)}={column}, or leave it out."
                )
            stored[feature] = column
        return stored

    def _is_read_otherwise(self, column: str) -> bool:
        if loose(column) in ("split", "mpp") or column in (*self._keys, *self.table.spec.box_columns):
            return True
        return names_an_id(column) and any(self.table.same_ids(column, key) for key in self._keys)

    def _unlisted_labels(self) -> list[str]:
        table, spec = self.table, self.table.spec
        asked = {*spec.stratify, *spec.text_columns, *(find_column(name, table.text) for name in spec.wanted)}
        current = (name for name in table.text if name in asked or name not in self._stale)
        candidates, patients = list(filter(self._may_be_label, current)), table.most_patients()
        for name in candidates:
            if name not in asked:
                earlier = "as in the dataset" if find_column(name, spec.withheld) else None
                if kind := looks_like(name, table.text[name], patients) or earlier:
                    self.withheld[name] = kind
        return [name for name in candidates if name not in self.withheld]

    def _is_private_by_name(self, column: str) -> bool:
        table = self.table
        names_group = column == table.spec.group_by and not names_site(column)
        return column in table.patient_columns() or names_personal_detail(column) or names_group

    def _may_be_label(self, column: str) -> bool:
        bookkeeping = self.table.is_unnamed(column) or names_uid(column) or column in self.table.links
        return not (self._is_private_by_name(column) or bookkeeping or self._is_read_otherwise(column))
