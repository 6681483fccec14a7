"""Makes small slides, CT scans and labels, runs the real jobs on them, and says how to load the datasets."""

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pipelines import dicom, wsi
from pipelines.runners.streams import tolerating_closed_output

_MARKER = ".microtome-demo"
_HOW_TO_LOAD = """
Open {report} in a browser, or load the records:

    from imaging_io import open_dataset

    dataset = open_dataset({folder!r})
    record = dataset[0]  # record["image"] is a NumPy array, record["diagnosis"] its label
    dataset.to_tensorflow("train")  # or .to_torch("train")
"""


@tolerating_closed_output()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pipelines.demo", description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("demo"), help="the folder to write (default: demo)")
    folder = parser.parse_args(argv).output
    if folder.is_file() or (any(folder.glob("*")) and not (folder / _MARKER).exists()):
        parser.error(f"{folder} holds files that the demo did not write. Name a new or empty folder with --output.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()

    from pipelines.demo_ct import write_ct_study
    from pipelines.demo_slides import write_cohort

    print(f"Drawing slides and CT scans in {folder / 'input'}", flush=True)
    slides, slide_labels = write_cohort(folder / "input")
    scans, scan_labels = write_ct_study(folder / "input")
    slide_flags = ["--splits=train=0.75,test=0.25", "--stratify=diagnosis"]
    scan_flags = ["--preset=rsna", "--splits=train=0.67,test=0.33", "--stratify=pe_present_on_image"]
    status = _run("wsi", wsi.main, slides, slide_labels, folder / "slides", slide_flags)
    status = status or _run("dicom", dicom.main, scans, scan_labels, folder / "ct", scan_flags)
    if not status:
        print(_HOW_TO_LOAD.format(report=folder / "slides" / "report.html", folder=str(folder / "slides")))
    return status


def _run(name: str, job: Callable[[list[str]], int], scans: Path, labels: Path, output: Path, more: list[str]) -> int:
    flags = [f"--input={scans}", f"--labels_csv={labels}", f"--output={output}", *more, "--mode=overwrite"]
    print(f"\n$ python -m pipelines.{name} {shlex.join(flags)}", flush=True)
    return job(flags)


if __name__ == "__main__":
    sys.exit(main())
