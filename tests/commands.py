"""Runs a job's real command as a process of its own, and compares datasets."""

import hashlib
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from imaging_io import open_dataset
from imaging_io.dataset.manifest import array_features

ROOT = Path(__file__).resolve().parent.parent


@contextmanager
def started(job, *flags, held=False, **how):
    """`python -m pipelines.JOB`, leading a session of its own, as a terminal's foreground job leads its group."""
    command = [sys.executable, "-m", *(["tests.held", job] if held else [f"pipelines.{job}"]), *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, start_new_session=True, **{"cwd": ROOT} | pipes | how) as process:
        try:
            yield process
        finally:
            for survivor in survivors(process):
                kill_tree(survivor)


def finish(process, expect=0, seconds=600):
    """Waits for a command, checks its exit status, and returns what it printed."""
    printed = process.communicate(timeout=seconds)[0]
    assert process.returncode == expect, printed
    return printed


def run_command(job, *flags, expect=0, **how):
    with started(job, *flags, **how) as process:
        return finish(process, expect)


def survivors(command):
    """The live processes of a command's session, orphans included. One that has given up its memory runs no more."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getsid(process.pid) == command.pid and process.memory_info().vms:
                found.append(process)
    return found


def kill_tree(root):
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.01)
    return result


def contents(dataset):
    """Every record of a verified dataset, in order, with its split and a digest of each array."""
    opened = open_dataset(dataset, accept_failed=True)
    opened.verify()
    records = []
    for record, split in zip(opened, opened.index["split"].to_pylist(), strict=True):
        for name in array_features(opened.features):
            record[name] = hashlib.sha256(record[name].tobytes()).hexdigest()
        records.append({"split": split} | {name: np.asarray(value).tolist() for name, value in record.items()})
    assert records
    return records
