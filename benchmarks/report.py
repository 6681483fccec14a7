"""The share of a job's CPU time that goes to its report, start-up left out. Linux only, since workers must be forked.

python -m benchmarks.report wsi|dicom FLAGS...
"""

import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from transforms.core.previews import Preview
from transforms.dicom import decode
from transforms.output import description
from transforms.slides import planner

spent = multiprocessing.Value("d", 0.0)


def counted(function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        started = time.process_time()
        result = function(*args)
        with spent.get_lock():
            spent.value += time.process_time() - started
        return result

    return timed


def main(job: str, *flags: str) -> None:
    for owner, name in (
        (planner, "slide_preview"),
        (decode, "preview_of"),
        (Preview, "save"),
        (description, "render_report"),
    ):
        setattr(owner, name, counted(getattr(owner, name)))
    with tempfile.TemporaryDirectory() as output:
        importlib.import_module(f"pipelines.{job}").main([*flags, f"--output={output}"])
    workers = os.times().children_user + os.times().children_system
    print(f"The report took {spent.value:.2f} of the workers' {workers:.2f} CPU s: {spent.value / workers:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
