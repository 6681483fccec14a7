"""What a label table costs in each format: python -m benchmarks.tables"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.dicom_inputs import write_labels
from benchmarks.measure import Cost, in_turns, least_ms, measure, microtome, print_table
from imaging_io.tables.join import join_ids
from imaging_io.tables.merge import read_table
from imaging_io.tables.spec import LabelSpec
from tests.dicom_files import write_series

_STAND_IN = 7654321  # in the ids of a file whose bytes are copied


def clinical_table(rows: int) -> pa.Table:
    """Two ids, a class, a grade and a measurement."""
    numbers = range(rows)
    return pa.table(
        {
            "SOPInstanceUID": [f"1.3.{number // 4}.{number % 4}" for number in numbers],
            "patient": [f"P{number // 4:06}" for number in numbers],
            "diagnosis": [("benign", "tumour", "normal")[number % 3] for number in numbers],
            "grade": [number % 4 for number in numbers],
            "size_mm": [number % 997 / 8 for number in numbers],
        }
    )


def write_formats(table: pa.Table, work: Path) -> dict[str, Path]:
    paths = {"CSV": work / "t.csv", "Parquet": work / "t.parquet", "workbook": work / "t.xlsx"}
    pyarrow.csv.write_csv(table, paths["CSV"], pyarrow.csv.WriteOptions(quoting_style="none"))
    pq.write_table(table, paths["Parquet"])
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in [table.column_names, *zip(*table.to_pydict().values(), strict=True)]:
        sheet.append(row)
    book.save(paths["workbook"])
    return paths


def _read_and_join(path: Path) -> None:
    join_ids(read_table(LabelSpec((str(path),))), [{"SOPInstanceUID": ["1.3.1.0"]}])


def _plan(work: Path, table: Path, python: str = sys.executable) -> Callable[[], Cost]:
    flags = {"input": work / "scans", "labels_csv": table, "output": work / "out", "workers": 1, "plan_only": True}
    return lambda: measure(microtome("dicom", python, **flags))


def _plan_patients(work: Path, patients: int, repeats: int) -> list[object]:
    """One small image each, as radiographs come, without a table and with one to split by."""
    data = write_series(work / "template", _STAND_IN, slices=1)[0].read_bytes()
    (scans := work / f"patients{patients}").mkdir()
    lines = ["PatientID,site,diagnosis,size_mm"]
    for number in range(10**6, 10**6 + patients):
        (scans / f"{number}.dcm").write_bytes(data.replace(b"%d" % _STAND_IN, b"%d" % number))
        lines.append(f"SECRET-{number},H{number % 97},{'ab'[number % 5 == 0]},{number % 9973 / 8}")
    (table := work / "patients.csv").write_text("\n".join(lines))
    plain = microtome("dicom", input=scans, output=work / "out", workers=1, plan_only=True)
    split = [*plain, f"--labels_csv={table}", "--stratify=diagnosis,size_mm", "--group_by=site", "--folds=5"]
    costs = in_turns({"plain": lambda: measure(plain), "split": lambda: measure(split)}, repeats)
    return [f"{patients:,}", costs["plain"].cpu, costs["split"].cpu, round(costs["split"].peak_mb)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="of the table in each format")
    parser.add_argument("--large_rows", type=int, default=2_000_000, help="of a CSV like RSNA's")
    parser.add_argument("--patients", type=int, default=3000, help="to split; and then ten times as many")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--before", help="the folder of another version's source, to plan the large table beside")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_series(work / "scans", 1)
        paths = write_formats(clinical_table(options.rows), work)
        alone = {name: least_ms(_read_and_join, [path]) / 1000 for name, path in paths.items()}
        jobs = in_turns({name: _plan(work, path) for name, path in paths.items()}, options.repeats)
        print_table(
            [f"{options.rows:,} rows", "read and join, CPU s", "times CSV", "--plan_only, CPU s", "times CSV"],
            [[n, alone[n], alone[n] / alone["CSV"], jobs[n].cpu, jobs[n].cpu / jobs["CSV"].cpu] for n in paths],
        )
        large = write_labels(work / "large.csv", options.large_rows)
        with large.open("a") as stream:
            stream.writelines(f"1.2.1,1.2.1.1,1.3.1.{number}{',0' * 14}\n" for number in range(4))
        tools = {"this version": _plan(work, large)}
        if options.before:
            (python := work / "before").write_text(
                f'#!/bin/sh\ncd "{options.before}" && exec "{sys.executable}" "$@"\n'
            )
            python.chmod(0o755)
            tools["before"] = _plan(work, large, str(python))
        rows = [[name, cost.cpu, round(cost.peak_mb)] for name, cost in in_turns(tools, options.repeats).items()]
        print_table([f"--plan_only, {options.large_rows:,} rows", "CPU s", "peak MB"], rows)
        cohorts = [_plan_patients(work, count, options.repeats) for count in (options.patients, 10 * options.patients)]
        print_table(["--plan_only, patients", "no table, CPU s", "strata, sites and folds, CPU s", "peak MB"], cohorts)


if __name__ == "__main__":
    main()
