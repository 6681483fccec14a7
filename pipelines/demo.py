"""Makes small slides, CT scans, outlines and labels, runs the real jobs on them, and says how to load the datasets."""

import argparse
import importlib
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from pipelines.runners.streams import tolerating_closed_output

_MARKER = ".microtome-demo"
_HOW_TO_LOAD = """
The demo has written:

    {folder}/slides      tiles of the slides, each with its diagnosis
    {folder}/ct          CT slices in the RSNA recipe
    {folder}/masks       CT volumes, each with a mask of the lungs and the tumour
    {folder}/nnUNet_raw  those volumes and masks, as nnU-Net takes them

Open the report.html of any of the first three in a browser, or load the records:

    from imaging_io import open_dataset

    dataset = open_dataset({slides!r})
    record = dataset[0]  # record["image"] is a NumPy array, record["diagnosis"] its label
    # With PyTorch or TensorFlow installed: dataset.to_torch("train") or dataset.to_tensorflow("train")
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
    scans, scan_labels = write_ct_study(folder / "input", outlined=True)
    tiles = [f"--labels_csv={slide_labels}", "--splits=train=0.75,test=0.25", "--stratify=diagnosis"]
    patients = "--splits=train=0.67,test=0.33"
    slices = [f"--labels_csv={scan_labels}", "--preset=rsna", patients, "--stratify=pe_present_on_image"]
    masks = [f"--annotations={scans}", "--roi_classes=lung=Lungs,tumour=GTV*", "--unit=volume", patients]
    status = (
        _run("wsi", slides, folder / "slides", tiles)
        or _run("dicom", scans, folder / "ct", slices)
        or _run("dicom", scans, folder / "masks", [*masks, "--folds=2"])
        or _run("export", folder / "masks", folder / "nnUNet_raw" / "Dataset001_Demo", ["--to=nnunet"])
    )
    if not status:
        print(_HOW_TO_LOAD.format(folder=folder, slides=str(folder / "slides")))
    return status


def _run(job: str, source: Path, output: Path, more: list[str]) -> int:
    flags = [f"--input={source}", f"--output={output}", *more, "--mode=overwrite"]
    print(f"\n$ python -m pipelines.{job} {shlex.join(flags)}", flush=True)
    return importlib.import_module(f"pipelines.{job}").main(flags)


if __name__ == "__main__":
    sys.exit(main())
