"""The flags for labels, splits and thinning, which slides, DICOM and repack share."""

import codecs
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from imaging_io import storage
from imaging_io.dataset.manifest import BOX_CLASSES, BOXES, REGION, REGION_OVERLAP
from imaging_io.errors import UsageError
from imaging_io.names import caseless, loose
from transforms.core.job_settings import DatasetSettings
from transforms.core.settings import Settings, setting
from transforms.core.split_names import TRAIN, UNLABELLED

_TABLE_PATH = re.compile(r"(.+?\.(?:csv|tsv|txt|xls[xmb]?|ods|parquet|pq)(?=\s*,)|.+)(?:\s*,\s*)?", re.IGNORECASE)


def _table_paths(text: str) -> list[str]:
    """Only a comma after a table's extension parts two paths, since a name may hold one."""
    return [storage.absolute(path) for path in _TABLE_PATH.findall(text)]


@dataclass(frozen=True, kw_only=True)
class LabelSettings(Settings):
    labels_csv: tuple[str, ...] = setting(
        (),
        help="the label table: CSV, TSV, a workbook or Parquet; several are joined on the column that they share",
        scope="remedy",
        path=True,
        split=_table_paths,
    )
    labels_sheet: tuple[str, ...] = setting(
        (), help="the sheet to read, or one for each workbook (default: the first)", scope="remedy"
    )
    labels_encoding: tuple[str, ...] = setting(
        (), help="of a text table, such as cp1252 or utf-16, or one for each (default: utf-8)", scope="remedy"
    )
    label_key: str | None = setting(
        None,
        help="the column, or columns, that name the slide, its folder, the patient or a DICOM keyword's value; "
        "row_number pairs row n with the slide whose name ends in n (default: the column that matches)",
    )
    label_columns: tuple[str, ...] = setting(
        (),
        help="columns to store (new=old renames), or the names for a table with no header "
        "(default: all but key and patient columns)",
    )
    box_columns: tuple[str, ...] = setting(
        (),
        help="the four columns of a box in its source's pixels, as in x,y,width,height, and perhaps a fifth for its "
        "class; an image may have several rows",
    )
    text_columns: tuple[str, ...] = setting((), help="label columns to store as text, though they hold numbers")
    na_values: tuple[str, ...] = setting((), help="more spellings of a missing cell")
    patient_regex: str | None = setting(
        None, help="takes the patient from a slide's name: its first group, or the match (default: a TCGA barcode)"
    )
    unlabelled: Literal["fail", "skip", "keep", "zero"] = setting(
        "fail",
        help="what becomes of a source with no row; keep puts it in a split named unlabelled, and zero labels it 0",
        scope="remedy",
    )

    def stored_columns(self) -> tuple[tuple[str, str], ...]:
        """--label_columns as (feature, column)."""
        parts = (item.partition("=") for item in self.label_columns)
        return tuple((new.strip(), (old if renamed else new).strip()) for new, renamed, old in parts)

    def box_features(self) -> tuple[str, ...]:
        """The names of the features that --box_columns gives each record."""
        return (BOXES, BOX_CLASSES, REGION, REGION_OVERLAP) if self.box_columns else ()

    def moves_pixels(self) -> bool:
        """Whether a place in a source may be another place in its records."""
        return job_moves_pixels(self.values())

    def check(self) -> None:
        super().check()
        if not self.labels_csv:
            for name in (
                "label_key",
                "label_columns",
                "box_columns",
                "text_columns",
                "labels_sheet",
                "labels_encoding",
            ):
                if getattr(self, name):
                    raise UsageError(f"--{name} needs a label table. Add --labels_csv.")
            if self.unlabelled == "zero":
                raise UsageError("--unlabelled=zero needs a table of the positives. Add --labels_csv.")
        for encoding in self.labels_encoding:
            try:
                "".encode(codecs.lookup(encoding).name)  # refuses codecs that are not for text
            except LookupError:
                raise UsageError(f"--labels_encoding={encoding} is not known. Try cp1252 or utf-16.") from None
        if not all(map(all, self.stored_columns())):
            raise UsageError(f"--label_columns takes names or new=old, not {','.join(self.label_columns)!r}.")
        try:
            re.compile(self.patient_regex or "")
        except re.error as error:
            raise UsageError(f"--patient_regex is not a regular expression: {error}.") from None


def job_moves_pixels(job: Mapping[str, Any]) -> bool:
    """By the settings of a job that reads slides or scans, as dataset.json stores them."""
    is_resized = job.get("size", "native").lower() != "native" or job.get("spacing")
    return bool(job.get("unit") != "slice" or job.get("orientation", "native") != "native" or is_resized)


class StratifyColumn(NamedTuple):
    name: str
    quantiles: int | None  # as in age:5


def stratify_columns(flag: str | None) -> list[StratifyColumn]:
    found = (re.fullmatch(r"\s*(.+?)(?::([0-9]{1,9}))?\s*", item) for item in (flag or "").split(","))
    return [StratifyColumn(item[1], int(item[2]) if item[2] else None) for item in found if item]


class KeepRule(NamedTuple):
    column: str
    value: str
    fraction: float


@dataclass(frozen=True, kw_only=True)
class SplitSettings(Settings):
    splits: tuple[str, ...] = setting(
        (),
        help="shares of the groups, as in train=0.8,validation=0.1,test=0.1 "
        "(default: the table's split column, else train=1)",
    )
    group_by: str | None = setting(
        None,
        help="what never straddles splits, besides a known patient: a column, or slide, study, series or a TCGA site "
        "(default: the patient, else the DICOM study)",
    )
    ignore_patients: bool = setting(
        False, help="go by --group_by alone, for scans whose patient ids are all one placeholder"
    )
    stratify: str | None = setting(
        None, help="columns whose classes each split and fold keeps in proportion; age:5 cuts numbers into 5 quantiles"
    )
    folds: int | None = setting(
        None, help="store a cross-validation fold from 0, grouped and stratified as splits are", minimum=2, maximum=1000
    )
    keep_fraction: tuple[str, ...] = setting(
        (), help="thin classes in the train split, as in pe_present_on_image:0=0.05"
    )
    balance: str | None = setting(
        None, help="thin the train split to equal numbers of records in this column's classes"
    )

    def shares(self) -> dict[str, float]:
        """--splits by name; train=1 without it."""
        shares: dict[str, float] = {}
        for item in self.splits or (f"{TRAIN}=1",):
            name, _, text = item.partition("=")
            share = _fraction(text)
            if not share:
                raise UsageError(f"--splits takes name=share, with a share above 0 and up to 1, not {item!r}.")
            if (name := split_name(name, "--splits")) in shares:
                raise UsageError(f"--splits names {name} twice.")
            shares[name] = share
        total = math.fsum(shares.values())
        if abs(total - 1) > 0.0101:  # lets 0.33 stand for a third
            raise UsageError(f"The shares in --splits must add up to 1, not {total:g}.")
        return {name: share / total for name, share in shares.items()}

    def keep_rules(self) -> list[KeepRule]:
        rules = []
        for item in self.keep_fraction:
            found = re.fullmatch(r"([^:]+):(.+)=([^=]+)", item)
            if not found or (fraction := _fraction(found[3])) is None:
                raise UsageError(f"--keep_fraction takes column:class=share, with a share from 0 to 1, not {item!r}.")
            rules.append(KeepRule(found[1].strip(), found[2].strip(), fraction))
        if len({(loose(rule.column), caseless(rule.value)) for rule in rules}) < len(rules):
            raise UsageError("--keep_fraction names a class twice. Give each class one share.")
        return rules

    def check(self) -> None:
        super().check()
        shares = self.shares()
        if (self.keep_rules() or self.balance) and TRAIN not in shares:
            raise UsageError("--keep_fraction and --balance thin the split named train, but --splits has none.")
        for name, quantiles in stratify_columns(self.stratify):
            if quantiles is not None and not 2 <= quantiles <= 100:
                raise UsageError(f"--stratify cuts {name} into 2 to 100 quantiles, not {quantiles}.")
        if self.ignore_patients and not self.group_by:
            raise UsageError("--ignore_patients needs --group_by, to say what stays together instead.")


@dataclass(frozen=True, kw_only=True)
class CohortSettings(SplitSettings, LabelSettings, DatasetSettings):
    """The settings of any job that labels and splits records."""


def is_class(value: Any, spelling: str) -> bool:
    """Whether a label's value is the class that a flag spells."""
    if value is None or isinstance(value, str):
        return value is not None and caseless(value) == caseless(spelling)
    try:
        return bool(value == float(spelling))
    except ValueError:
        return False


def split_name(text: str, origin: str) -> str:
    """A split's name in lower case, checked because it becomes a folder's name."""
    name = text.strip().lower()
    if name in ("index", UNLABELLED):
        raise UsageError(f"{origin}: the name {name} is taken by another folder of the dataset. Rename that split.")
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        raise UsageError(
            f"{origin}: {text[:70]!r} cannot name a split's folder. Use up to 64 letters, digits, _ and -, "
            "and start with a letter or a digit."
        )
    return name


def _fraction(text: str) -> float | None:
    try:
        return float(text) if 0 <= float(text) <= 1 else None
    except ValueError:
        return None
