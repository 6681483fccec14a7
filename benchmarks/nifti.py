"""The NIfTI job beside MONAI, from full-size scans with 20 structures to 1 mm; a volume's memory; long scans.

python -m benchmarks.nifti --data=SAMPLE_DATA --peer_python=ENVIRONMENT/bin/python
"""

import argparse
import functools
import shutil
import tempfile
from pathlib import Path

import cv2
import nibabel
import numpy as np
import pydicom
from pydicom import uid

from benchmarks.dicom_inputs import real_slices, write_scans
from benchmarks.measure import ROOT, in_turns, measure, microtome, print_table, with_worker_peak
from imaging_io import open_dataset

_STRUCTURES = 20
_SPACING = (-0.75, 0.75, 1.25)  # stored as dcm2niix stores axial CT


def write_task(folder: Path, data: Path, cases: int, depth: int) -> Path:
    """Real slices over and over, with ellipsoids drawn on them, laid out as a Decathlon task."""
    files = map(pydicom.dcmread, sorted((data / "dicom/series/abdomen_crlm_1004").iterdir()))
    planes = [(file.pixel_array + float(file.RescaleIntercept)).astype(np.int16)[::-1] for file in files]
    image, random = np.stack([planes[at % len(planes)] for at in range(depth)]), np.random.default_rng(0)
    labels = np.zeros(image.shape, np.uint8)
    for value in range(1, _STRUCTURES + 1):
        centre, radii, middle = random.integers(130, 380, 2), random.integers(15, 80, 2), random.uniform(0.15, 0.85)
        for at, plane in enumerate(labels):
            if (share := 1 - ((at / depth - middle) / 0.2) ** 2) > 0:
                cv2.ellipse(plane, centre.tolist(), (radii * share**0.5).astype(int).tolist(), 0, 0, 360, value, -1)
    for name, values in (("imagesTr", image), ("labelsTr", labels)):
        (folder / name).mkdir(parents=True)
        nibabel.Nifti1Image(values.T, np.diag([*_SPACING, 1])).to_filename(first := folder / name / "case_0.nii.gz")
        for number in range(1, cases):
            shutil.copy(first, folder / name / f"case_{number}.nii.gz")
    return folder


def speed(options: argparse.Namespace, work: Path) -> None:
    """One worker, less the start-up that a scan of two slices shows. Ours includes the writing."""
    tasks = [
        write_task(work / "tiny", options.data, 1, 2),
        write_task(work / "full", options.data, options.cases, options.depth),
    ]
    clear = functools.partial(shutil.rmtree, work / "out", ignore_errors=True)
    tools = {
        "Microtome": lambda task: microtome(
            "nifti", input=task, output=work / "out", unit="volume", spacing=1, workers=1
        )
    }
    if options.peer_python:
        tools["MONAI"] = lambda task: [options.peer_python, ROOT / "benchmarks/peers/run_monai_nifti.py", task]
    runs = {
        (name, task): functools.partial(measure, tool(task), 1, clear) for name, tool in tools.items() for task in tasks
    }
    found = in_turns(runs, options.repeats)
    costs = {name: found[name, tasks[1]].less(found[name, tasks[0]]) for name in tools}
    rows = [
        [
            name,
            cost.cpu / options.cases,
            cost.wall / options.cases,
            cost.cpu / costs["Microtome"].cpu,
            round(cost.peak_mb),
        ]
        for name, cost in costs.items()
    ]
    print_table(["tool", "CPU s a scan", "wall s a scan", "CPU beside ours", "peak MB"], rows)


def memory(options: argparse.Namespace, work: Path) -> None:
    """A worker's peak over three scans, and that less its peak on tiny ones, beside its largest record."""
    templates = real_slices(options.data, uid.ExplicitVRLittleEndian)
    inputs = {
        "nifti": [write_task(work / f"nifti{depth}", options.data, 3, depth) for depth in (2, options.depth)],
        "dicom": [write_scans(work / f"dicom{depth}", templates, 3 * depth, depth) for depth in (2, options.depth)],
    }
    clear, rows = functools.partial(shutil.rmtree, work / "out", ignore_errors=True), []

    def peak(job: str, scans: Path, **flags: object) -> float:
        command = microtome(job, input=scans, output=work / "out", unit="volume", workers=1, **flags)
        return with_worker_peak(command, clear)[1]

    for job, (tiny, full) in inputs.items():
        idle = peak(job, tiny, spacing=1)
        for flags in ({}, {"spacing": 1}, {"spacing": 1, "window": "lung"}, {"spacing": 2}):
            most = peak(job, full, **flags)
            records = open_dataset(work / "out")
            size = max(sum(one[name].nbytes for name in ("image", "mask") if name in one) for one in records) / 1e6
            shown = " ".join(f"--{name}={value}" for name, value in flags.items()) or "native"
            rows.append([job, shown, round(size), round(most), most / size, (most - idle) / size])
    print_table(["job", "flags", "record MB", "peak MB", "peak / record", "less an idle worker's"], rows)


def length(options: argparse.Namespace, work: Path) -> None:
    """A compressed scan to slices, at the usual length and at ten times that. A slice should cost the same in both."""
    clear, costs = functools.partial(shutil.rmtree, work / "out", ignore_errors=True), {}
    for depth in (2, options.depth, 10 * options.depth):
        task = write_task(work / str(depth), options.data, 1, depth)
        costs[depth] = measure(microtome("nifti", input=task, output=work / "out", workers=1), options.repeats, clear)
    start_up = costs.pop(2)
    rows = [[depth, 1000 * cost.less(start_up).cpu / depth, round(cost.peak_mb)] for depth, cost in costs.items()]
    print_table(["slices", "CPU ms a slice", "peak MB"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, length)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the sample data, with real CT in dicom/series")
    parser.add_argument("--peer_python", help="a Python that has benchmarks/peers/monai.txt")
    parser.add_argument("--only", choices=parts, help="run one part")
    parser.add_argument("--cases", type=int, default=4)
    parser.add_argument("--depth", type=int, default=300, help="slices of 512 x 512 in a scan")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](options, Path(work).resolve())


if __name__ == "__main__":
    main()
