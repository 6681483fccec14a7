"""What the closing summary says of the sources. The commit counts it, so that the launcher reads no ledger."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from imaging_io import storage
from transforms.core.dispatch import worst_problems
from transforms.core.run import Run
from transforms.output.sheets import Sheet

_NAME = "troubles.json"


@dataclass(frozen=True)
class Troubles:
    skipped: Mapping[str, int] = field(default_factory=dict)  # sources by reason, the commonest first
    warned: int = 0  # sources
    damaged: int = 0  # samples of the sources that are ok
    problems: Sequence[Sequence[str]] = ()  # as in Totals

    @classmethod
    def of(cls, sheets: Iterable[Sheet]) -> Self:
        skipped, warned, damaged, problems = Counter[str](), 0, 0, list[list[str]]()
        for sheet in sheets:
            statuses = sheet.column("status")
            warned += sum(map(bool, sheet.column("warning")))
            damaged += sum(n for n, own in zip(sheet.column("damaged"), statuses, strict=True) if n and own == "ok")
            rows = sheet.rows([at for at, status in enumerate(statuses) if status != "ok"])
            skipped.update(row["reason"] for row in rows if row["status"] == "skipped")
            found = [[row["status"], row["source"], row["detail"]] for row in rows if row["status"] != "skipped"]
            problems = worst_problems(problems + found)
        return cls(dict(skipped.most_common()), warned, damaged, problems)

    def write(self, run: Run) -> None:
        storage.write_bytes(run.work_path(_NAME), json.dumps(vars(self)).encode())

    @classmethod
    def read(cls, run: Run) -> Self:
        """Empty where a later job has already replaced the dataset."""
        return cls(**json.loads(storage.read_if_present(run.work_path(_NAME)) or "{}"))
