"""Standardises, fits, projects and writes a table, beside scikit-learn and PySpark ML on the same cores.

python -m benchmarks.pca [--peer_python PYTHON] [--rows 2000000]
"""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.measure import ROOT, Cost, measure, microtome, print_table
from pipelines.local_runner import usable_cores

_ROW_GROUP = 65_536
_START_UP_ROWS = 1000


def write_table(path: Path, rows: int, columns: int) -> None:
    """Noisy mixtures of eight factors, each column with its own mean and spread, and a label."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((columns, 8)) * np.geomspace(3, 0.5, 8)
    mean, spread = rng.normal(0, 100, (columns, 1)), rng.lognormal(0, 1, (columns, 1))
    schema = pa.schema([*((f"x{number}", pa.float64()) for number in range(columns)), ("label", pa.string())])
    is_csv = path.suffix == ".csv"
    with csv.CSVWriter(path, schema) if is_csv else pq.ParquetWriter(path, schema, use_dictionary=["label"]) as writer:
        for start in range(0, rows, _ROW_GROUP):
            factors = rng.standard_normal((8, min(_ROW_GROUP, rows - start)))
            values = (mixing @ factors + rng.standard_normal((columns, factors.shape[1]))) * spread + mean
            writer.write_table(pa.table([*values, np.where(factors[0] > 0, "high", "low")], schema=schema))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", help="of an environment with benchmarks/peers/pyspark.txt")
    parser.add_argument("--format", choices=("parquet", "csv"), default="parquet")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--columns", type=int, default=128)
    parser.add_argument("--cores", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, full, output = (Path(scratch, name) for name in (f"small.{flags.format}", f"full.{flags.format}", "out"))
        write_table(small, _START_UP_ROWS, flags.columns)
        write_table(full, flags.rows, flags.columns)
        peers = ROOT / "benchmarks" / "pca_peers.py"
        tools: dict[str, Callable[[Path], list]] = {
            "Microtome": lambda table: microtome(
                "pca", input=table, output=output, color_by="label", workers=flags.cores
            ),
            "scikit-learn": lambda table: [sys.executable, peers, "scikit-learn", table, output, flags.cores],
        }
        if flags.peer_python:
            tools["PySpark ML"] = lambda table: [flags.peer_python, peers, "pyspark", table, output, flags.cores]

        def timed(command: list) -> Cost:
            return measure(command, flags.repeats, before=lambda: shutil.rmtree(output, ignore_errors=True))

        costs = {name: (timed(command(full)), timed(command(small))) for name, command in tools.items()}
    _report(costs, f"{flags.rows:,} rows by {flags.columns} columns, on {flags.cores} cores.")


def _report(costs: dict[str, tuple[Cost, Cost]], title: str) -> None:
    ratios = {name: re.findall(r"pc\d (\d\.\d+)", whole.output) for name, (whole, _) in costs.items()}
    if not all(
        np.allclose(np.array(found, float), np.array(ratios["Microtome"], float), 0, 2e-8) for found in ratios.values()
    ):
        raise SystemExit(f"The tools disagree on the explained variance ratios: {ratios}")
    print(f"{title} Start-up is the same command on {_START_UP_ROWS:,} rows.\n")
    net = {name: whole.less(start_up) for name, (whole, start_up) in costs.items()}
    print_table(
        ["tool", "wall s", "less start-up", "times ours", "CPU s less start-up", "largest process MB"],
        [
            [
                name,
                whole.wall,
                net[name].wall,
                net[name].wall / net["Microtome"].wall,
                net[name].cpu,
                round(whole.peak_mb),
            ]
            for name, (whole, _) in costs.items()
        ],
    )


if __name__ == "__main__":
    main()
