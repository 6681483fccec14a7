"""Series with an RTSTRUCT of 20 structures to NIfTI, beside med-imagetools; what masks add; and peak memory.

python -m benchmarks.segmentation --data=SAMPLE_DATA --peer_python=ENVIRONMENT/bin/python
"""

import argparse
import functools
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement

from benchmarks.dicom_inputs import SERIES_SLICES, real_slices, write_scans
from benchmarks.measure import ROOT, Cost, in_turns, measure, microtome, print_table, run_parts, with_worker_peak
from imaging_io import open_dataset
from imaging_io.nifti.writing import write_nifti
from tests.dicom_files import item
from tests.scan_annotations import write_rtstruct, write_seg

_STRUCTURES, _TINY, _GAP = 20, 10, 1.25
_CONTOUR_DATA = pydicom.tag.Tag("ContourData")


def write_structures(scans: Path, folder: Path) -> Path:
    """A body and 19 lobed organs for each series, with a point for each pixel of outline, as planning systems write."""
    for series in scans.glob("*/*"):
        files = list(series.iterdir())
        image = pydicom.dcmread(files[0], stop_before_pixels=True)
        rng, pixel, regions = np.random.default_rng(0), float(image.PixelSpacing[0]), []
        for number in range(_STRUCTURES):
            radius, centre = (rng.uniform(15, 70), rng.uniform(150, 360, 2)) if number else (210, np.array([256, 256]))
            middle, half = (rng.uniform(0.2, 0.8), rng.uniform(0.08, 0.25)) if number else (0.5, 2)
            shares = 1 - ((np.linspace(0, 1, len(files)) - middle) / half) ** 2
            contours = [
                _contour(centre, radius * share**0.5, pixel, level * _GAP)
                for level, share in enumerate(shares)
                if share > 0.02
            ]
            regions.append(item(ReferencedROINumber=7 + number, ContourSequence=contours))
        study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=image.SeriesInstanceUID)])
        write_rtstruct(
            folder / f"{series.name}.dcm",
            0,
            {f"structure_{number:02}": [] for number in range(_STRUCTURES)},
            PatientID="",
            ReferencedFrameOfReferenceSequence=[item(FrameOfReferenceUID="1.4", RTReferencedStudySequence=[study])],
            ROIContourSequence=regions,
        )
    return folder


def _contour(centre: np.ndarray, radius: float, pixel: float, z: float) -> pydicom.Dataset:
    angles = np.linspace(0, 2 * np.pi, int(2 * np.pi * radius) + 3, endpoint=False)
    points = centre + (radius * (1 + 0.1 * np.sin(5 * angles + z / 9)) * np.array([np.cos(angles), np.sin(angles)])).T
    text = "\\".join(f"{x:.2f}\\{y:.2f}\\{z:.2f}" for x, y in (points * pixel - 200).tolist()).encode()
    text += b" " * (len(text) % 2)
    contour = item(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points))
    contour[_CONTOUR_DATA] = RawDataElement(_CONTOUR_DATA, "DS", len(text), text, 0, True, True)
    contour.set_original_encoding(True, True, "iso8859")  # so that pydicom does not parse every number
    return contour


def _cohort(options: argparse.Namespace, folder: Path, series: int, slices: int) -> Path:
    templates = real_slices(options.data, uid.ExplicitVRLittleEndian)
    write_structures(write_scans(folder / "scans", templates, series * slices, slices), folder / "drawn")
    return folder


def _job(cohort: Path, **flags: object) -> list[str]:
    return microtome("dicom", input=cohort / "scans", output=cohort / "out", workers=1, **flags)


def _clear(cohort: Path) -> None:
    for name in ("out", "nifti"):
        shutil.rmtree(cohort / name, ignore_errors=True)


def _ours(cohort: Path, **flags: object) -> Cost:
    return measure(_job(cohort, **flags), before=functools.partial(_clear, cohort))


def _to_nifti(cohort: Path) -> Cost:
    first = _ours(cohort, annotations=cohort / "drawn", unit="volume")
    second = measure(microtome("export", input=cohort / "out", output=cohort / "nifti", to="nifti", workers=1))
    return Cost(*(first[at] + second[at] for at in range(3)), max(first.peak_mb, second.peak_mb), "")


def _peer(python: str, cohort: Path) -> Cost:
    command = [
        python,
        ROOT / "benchmarks/peers/run_med_imagetools.py",
        cohort / "scans",
        cohort / "drawn",
        cohort / "out",
    ]
    return measure(command, before=functools.partial(_clear, cohort))


def speed(options: argparse.Namespace, work: Path) -> None:
    """One worker, on uncompressed series. A run on one short series counts as start-up."""
    tiny, full = (
        _cohort(options, work / "tiny", 1, _TINY),
        _cohort(options, work / "full", options.series, options.slices),
    )
    tools = {"Microtome, to NIfTI (two commands)": _to_nifti}
    if options.peer_python:
        tools["med-imagetools, to NIfTI"] = functools.partial(_peer, options.peer_python)
    for unit in () if options.only_nifti else ("volume", "slice"):
        tools[f"--unit={unit}, with masks"] = lambda at, unit=unit: _ours(at, unit=unit, annotations=at / "drawn")
        tools[f"--unit={unit}, without"] = functools.partial(_ours, unit=unit)
    runs = {(name, cohort): functools.partial(tool, cohort) for name, tool in tools.items() for cohort in (tiny, full)}
    costs, series = in_turns(runs, options.repeats), options.series - _TINY / options.slices
    net = {name: costs[name, full].less(costs[name, tiny]) for name in tools}
    ours = next(iter(net.values()))
    rows = [
        [name, cost.cpu / series, cost.cpu / ours.cpu, costs[name, full].cpu, round(cost.peak_mb)]
        for name, cost in net.items()
    ]
    print_table(["tool", "CPU s a series", "times the first row", "CPU s in all, with start-up", "peak MB"], rows)


def formats(options: argparse.Namespace, work: Path) -> None:
    """What the same masks add to a job of slices, by the files that they come in. The series' units alternate."""
    cohort = _cohort(options, work, options.series, options.slices)
    _ours(cohort, annotations=cohort / "drawn", unit="volume")
    for record in open_dataset(cohort / "out"):
        _write_as_others(cohort, record)
    drawn = {"RTSTRUCT": "drawn", "SEG": "seg", "a label map": "map", "a label map for each structure": "each"}
    runs = {name: functools.partial(_ours, cohort, annotations=cohort / folder) for name, folder in drawn.items()}
    costs = in_turns({"none": functools.partial(_ours, cohort), **runs}, options.repeats)
    rows = [[name, (costs[name].cpu - costs["none"].cpu) / options.series] for name in drawn]
    print_table(["annotations", "CPU s that they add to a series"], rows)


def _write_as_others(cohort: Path, record: Mapping[str, Any]) -> None:
    mask, name = record["mask"][..., 0], record["series_uid"]
    write_nifti(str(cohort / f"map/{name}.nii.gz"), mask, record["affine"])
    for value in range(1, _STRUCTURES + 1):
        write_nifti(str(cohort / f"each/{name}/structure_{value:02}.nii.gz"), mask == value, record["affine"])
    with warnings.catch_warnings(action="ignore"):  # the sample files' UIDs were replaced by hashes
        headers = {path: pydicom.dcmread(path, stop_before_pixels=True) for path in cohort.glob("scans/*/*/*")}
    own = [path for path, header in headers.items() if header.SeriesInstanceUID == name]
    own.sort(key=lambda path: float(headers[path].ImagePositionPatient[2]))
    names = [f"structure_{number:02}" for number in range(_STRUCTURES)]
    write_seg(cohort / f"seg/{name}.dcm", own, mask, names)


def memory(options: argparse.Namespace, work: Path) -> None:
    """The worker that makes one volume, with all that it has imported."""
    cohort, record = _cohort(options, work, 1, options.slices), options.slices * 512 * 512 * 3 / 1e6
    job = _job(cohort, annotations=cohort / "drawn", unit="volume")
    _, peak = with_worker_peak(job, functools.partial(_clear, cohort))
    print_table(["record MB", "worker's peak MB", "ratio"], [[round(record), round(peak), peak / record]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the sample data, with real CT in dicom/series")
    parser.add_argument("--peer_python", help="a Python that has benchmarks/peers/med-imagetools.txt")
    parser.add_argument("--only_nifti", action="store_true", help="leave out the rows that show what masks add")
    parser.add_argument("--series", type=int, default=4)
    parser.add_argument("--slices", type=int, default=SERIES_SLICES, help="of each series")
    run_parts(parser, (speed, formats, memory), scratch_gb=2)


if __name__ == "__main__":
    main()
