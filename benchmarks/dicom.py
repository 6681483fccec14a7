"""The DICOM job beside MONAI and the classic recipe; how planning grows; what cannot be spread; and peak memory.

python -m benchmarks.dicom --data=SAMPLE_DATA --peer_python=ENVIRONMENT/bin/python
"""

import argparse
import functools
import json
import shutil
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from pydicom import uid

from benchmarks.dicom_floor import floor_ms
from benchmarks.dicom_inputs import real_slices, write_labels, write_scans
from benchmarks.measure import ROOT, Cost, in_turns, measure, microtome, print_table, run_parts

_TINY = 25  # slices in the run whose cost counts as start-up
_LARGE = 100_000
_RSNA_RECORD_BYTES = 224 * 224 * 3 * 4
SYNTAXES = {
    "uncompressed": uid.ExplicitVRLittleEndian,
    "RLE": uid.RLELossless,
    "JPEG Lossless": uid.JPEGLosslessSV1,
    "JPEG-LS": uid.JPEGLSLossless,
    "JPEG 2000": uid.JPEG2000Lossless,
    "HTJ2K": uid.HTJ2KLossless,
}


def _job(work: Path, scans: Path, repeats: int = 1, **flags: object) -> Cost:
    return _measure(microtome("dicom", input=scans, output=work / "out", workers=1, **flags), work, repeats)


def _measure(command: list, work: Path, repeats: int) -> Cost:
    return measure(command, repeats, functools.partial(shutil.rmtree, work / "out", ignore_errors=True))


def _peer(options: argparse.Namespace, work: Path, name: str, scans: Path, labels: object) -> Cost:
    script = ROOT / "benchmarks" / "peers" / "ct_recipes.py"
    return _measure([options.peer_python, script, name, scans, labels, work / "out"], work, 1)


def _race(tools: Mapping[str, Callable[[Path], Cost]], tiny: Path, full: Path, repeats: int) -> dict[str, Cost]:
    """Each tool's cost, less its start-up."""
    runs = {(name, scans): functools.partial(tool, scans) for name, tool in tools.items() for scans in (tiny, full)}
    costs = in_turns(runs, repeats)
    return {name: costs[name, full].less(costs[name, tiny]) for name in tools}


def speed(options: argparse.Namespace, work: Path) -> None:
    """One worker with --preset=rsna, labels and writing included."""
    labels, rows = write_labels(work / "labels.csv", options.slices), []

    def ours(scans: Path, **flags: object) -> Cost:
        return _job(work, scans, labels_csv=labels, preset="rsna", **flags)

    def peer(name: str, scans: Path) -> Cost:
        return _peer(options, work, name, scans, labels)

    tools = {"Microtome": ours}
    if options.peer_python:
        tools["MONAI (no labels, no writing)"] = functools.partial(peer, "monai")
        tools["classic recipe"] = functools.partial(peer, "classic")
    tools["Microtome, 5% of negatives kept"] = functools.partial(ours, keep_fraction="pe_present_on_image:0=0.05")
    for syntax in ("JPEG Lossless", "uncompressed"):
        templates = real_slices(options.data, SYNTAXES[syntax])
        tiny, full = write_scans(work / "tiny", templates, _TINY), write_scans(work / "full", templates, options.slices)
        costs = _race(tools, tiny, full, options.repeats)
        per_slice = 1000 / (options.slices - _TINY)
        for name, cost in costs.items():
            times = cost.cpu * per_slice, cost.wall * per_slice, cost.cpu / costs["Microtome"].cpu
            rows.append([syntax, name, *times, round(cost.peak_mb)])
    print_table(["files", "tool", "CPU ms a slice", "wall ms a slice", "CPU, times Microtome's", "peak MB"], rows)


def kinds(options: argparse.Namespace, work: Path) -> None:
    """Each transfer syntax with default flags, then other flags on JPEG Lossless, each beside its floor.

    The kernel's time is left out. It goes to the page cache, and varies threefold on a virtual machine.
    """
    runs: list[tuple[str, dict]] = [(name, {}) for name in SYNTAXES]
    variants = [{"unit": "volume"}, {"neighbors": 1}, {"window": "lung,pe,mediastinum", "encoding": "png"}]
    runs += [("JPEG Lossless", flags) for flags in [*variants, {"format": "parquet"}, {"format": "webdataset"}]]
    rows = []
    for syntax, flags in runs:
        templates = real_slices(options.data, SYNTAXES[syntax])
        count = options.slices // (20 if syntax == "JPEG 2000" else 2)
        tiny, full = write_scans(work / "tiny", templates, _TINY), write_scans(work / str(count), templates, count)
        start_up = _job(work, tiny, options.repeats, **flags)
        each = _job(work, full, options.repeats, **flags).less(start_up).user * 1000 / (count - _TINY)
        floor = floor_ms(full, work / "out")
        rows.append([syntax, " ".join(f"--{name}={value}" for name, value in flags.items()), each, floor, each / floor])
    print_table(["files", "flags", "user CPU ms a slice", "floor ms", "ratio"], rows)


def resampling(options: argparse.Namespace, work: Path) -> None:
    """Volumes of 250 slices to 1 mm voxels, beside MONAI's load and Spacing."""
    templates = real_slices(options.data, SYNTAXES["JPEG Lossless"])
    tiny, full = write_scans(work / "tiny", templates, _TINY), write_scans(work / "volumes", templates, 1000)
    tools = {"Microtome": functools.partial(_job, work, unit="volume", spacing=1)}
    if options.peer_python:
        tools["MONAI (no writing)"] = lambda scans: _peer(options, work, "monai_volumes", scans, "")
    costs = _race(tools, tiny, full, options.repeats)
    rows = [[name, cost.cpu * 1000 / (1000 - _TINY), round(cost.peak_mb)] for name, cost in costs.items()]
    print_table(["--unit=volume --spacing=1", "CPU ms a slice", "peak MB"], rows)


def planning(options: argparse.Namespace, work: Path) -> None:
    """--plan_only, on real headers with 8 x 8 pixels. Time and memory for each file should not grow."""
    templates, labels = (
        real_slices(options.data, SYNTAXES["uncompressed"], side=8),
        write_labels(work / "labels.csv", 100_000),
    )
    costs = {
        count: _job(
            work, write_scans(work / "scans", templates, count), options.repeats, labels_csv=labels, plan_only=True
        )
        for count in (_TINY, 10_000, 30_000, 100_000)
    }
    start_up = costs.pop(_TINY)
    rows = [
        [
            f"{count:,}",
            cost.less(start_up).cpu * 1000 / count,
            round(cost.peak_mb),
            round(cost.peak_mb - start_up.peak_mb),
        ]
        for count, cost in costs.items()
    ]
    print_table(["files planned", "CPU ms a file", "peak MB", "MB above start-up"], rows)


def serial(options: argparse.Namespace, work: Path) -> None:
    """The CPU time that more cores cannot share, as a part of that of 100,000 files with --preset=rsna.

    Those would take 80 GB. The launcher and the stages of one bundle see no pixels, so they are timed on files of
    8 x 8, in as many series and units. The other stages are timed on --slices whole files, and scaled.
    """
    labels = write_labels(work / "labels.csv", _LARGE)

    def stages(scans: Path, shrinking: float = 1, **flags: object) -> dict[str, list[float]]:
        job = microtome("dicom", input=scans, output=work / "out", labels_csv=labels, workers=2, **flags)
        output = _measure([sys.executable, "-m", "benchmarks.dicom_stages", shrinking, *job[3:]], work, 1).output
        return json.loads(output.splitlines()[-1])

    small = write_scans(work / "small", real_slices(options.data, SYNTAXES["uncompressed"], side=8), _LARGE)
    few, syntaxes = options.slices // 5, ("JPEG Lossless", "uncompressed")
    scans = {
        (syntax, slices): write_scans(work / f"{syntax} {slices}", real_slices(options.data, SYNTAXES[syntax]), slices)
        for syntax in syntaxes
        for slices in (few, options.slices)
    }
    rounds, runs = [], []
    for _ in range(options.repeats):  # in turns, since the machine's speed drifts
        rounds.append({key: stages(folder, preset="rsna") for key, folder in scans.items()})
        runs.append(stages(small, _RSNA_RECORD_BYTES / (8 * 8 * 2)))
    print(f"{len(list((work / 'out').rglob('*.tfrecord'))):,} units\n")
    alone = {name: statistics.median(run[name][0] for run in runs) for name, own in runs[0].items() if len(own) == 1}

    def shared_seconds(*key: object) -> float:
        return statistics.median(sum(sum(own) for name, own in one[key].items() if name not in alone) for one in rounds)

    spread = {}
    for syntax in syntaxes:  # the difference leaves out the workers' start-up, which does not grow
        more = shared_seconds(syntax, options.slices) - shared_seconds(syntax, few)
        spread[syntax] = more * _LARGE / (options.slices - few)
    whole = sum(alone.values())
    rows = [
        [name, seconds, *(f"{seconds / (whole + rest):.1%}" for rest in spread.values())]
        for name, seconds in {**alone, "all of these": whole}.items()
    ]
    header = [f"of {whole + rest:,.0f} s, {syntax}" for syntax, rest in spread.items()]
    print_table([f"on one core, {_LARGE:,} files", "CPU s", *header], rows)


def memory(options: argparse.Namespace, work: Path) -> None:
    """The largest process, with a table of RSNA's size and with one long series as a volume."""
    templates = real_slices(options.data, SYNTAXES["JPEG Lossless"])
    scans, labels = write_scans(work / "scans", templates, 1000), write_labels(work / "labels.csv", 2_000_000)
    volume = write_scans(work / "volume", templates, 1000, series_slices=1000)
    runs = {
        "1,000 slices": (scans, {"preset": "rsna"}),
        "the same, with 2,000,000 label rows": (scans, {"preset": "rsna", "labels_csv": labels}),
        "a 1000 x 512 x 512 volume (524 MB)": (volume, {"unit": "volume"}),
        "the same, at --spacing=1": (volume, {"unit": "volume", "spacing": 1}),
        "the same, native, as a float32 window (1,049 MB)": (volume, {"unit": "volume", "window": "lung"}),
    }
    costs = {name: _job(work, folder, **flags) for name, (folder, flags) in runs.items()}
    print_table(["run", "CPU s", "peak MB"], [[name, cost.cpu, round(cost.peak_mb)] for name, cost in costs.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the sample data, with real CT in dicom/series")
    parser.add_argument(
        "--peer_python", help="a Python that has benchmarks/peers/monai.txt; without it, no peer is run"
    )
    parser.add_argument("--slices", type=int, default=5000)
    run_parts(parser, (speed, kinds, resampling, planning, serial, memory), scratch_gb=7)


if __name__ == "__main__":
    main()
