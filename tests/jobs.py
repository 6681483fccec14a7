"""Runs a job as its command would, and reads back what it wrote."""

import csv
import json
from pathlib import Path

from imaging_io import open_dataset


def run_job(job, output, expect=0, **flags):
    """Calls `job.main` with these flags and checks the exit status. A list becomes a comma-separated value."""
    words = {name: ",".join(map(str, v)) if isinstance(v, list) else v for name, v in flags.items()}
    status = job.main([f"--{name}={value}" for name, value in {"output": output, "workers": 1, **words}.items()])
    assert status == expect
    return Output(Path(output))


def logged(log, function, line):
    """The function, which also writes `line(*arguments)` to a file, where a test sees what the workers did."""

    def logging(*arguments):
        with log.open("a") as stream:
            stream.write(f"{line(*arguments)}\n")
        return function(*arguments)

    return logging


class Output:
    def __init__(self, folder):
        self.folder = folder

    @property
    def manifest(self):
        return json.loads((self.folder / "dataset.json").read_text())

    @property
    def sources(self):
        """The rows of sources.csv, by file name."""
        with (self.folder / "sources.csv").open(newline="", encoding="utf-8") as stream:
            return {Path(row["source"]).name: row for row in csv.DictReader(stream)}

    @property
    def verdicts(self):
        return {name: (row["status"], row["reason"]) for name, row in self.sources.items()}

    @property
    def records(self):
        return list(open_dataset(str(self.folder), accept_failed=True))
