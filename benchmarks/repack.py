"""Times repack beside a plain copy of the files, and compares its memory on a dataset with ten times the records.

python -m benchmarks.repack [--records 200000]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.datasets import make_dataset, tissue_images
from benchmarks.measure import Cost, measure, microtome, print_table

PER_SLIDE = 2000
JOBS = {
    "even shards": {},
    "--shuffle": {"shuffle": True},
    "new splits, as Parquet": {"splits": "train=0.8,test=0.2", "stratify": "grade", "format": "parquet"},
    "--fraction=0.1": {"fraction": 0.1, "stratify": "grade"},
}
ALL_AT_ONCE = {"shuffle": True, "row_numbers": True, "splits": "train=0.8,test=0.2", "shard_mb": 16}


def make(folder: Path, side: int, encoding: str, records: int) -> Path:
    return make_dataset(folder, tissue_images(side), encoding, -(-records // PER_SLIDE), min(records, PER_SLIDE))


def repack(source: Path, **flags: object) -> Cost:
    output = source.with_name("repacked")
    command = microtome("repack", input=source, output=output, **flags)
    cost = measure(command, 3, lambda: shutil.rmtree(output, ignore_errors=True))
    shutil.rmtree(output)
    return cost


def time_jobs(scratch: Path) -> None:
    records = 20 * PER_SLIDE
    start_up = repack(make(scratch / "one", 256, "jpeg", 1))
    source = make(scratch / "jpeg", 256, "jpeg", records)
    size = sum(path.stat().st_size for path in source.glob("train/*"))
    costs = {"cp -r": measure(["cp", "-r", source / "train", scratch / "copy"])}
    shutil.rmtree(scratch / "copy")
    costs |= {name: repack(source, **flags).less(start_up) for name, flags in JOBS.items()}
    print(f"{records:,} JPEG records, {size / 1e6:,.0f} MB; start-up of {start_up.wall:.1f} s left out")
    rows = [[name, cost.wall, cost.cpu, round(cost.peak_mb)] for name, cost in costs.items()]
    print_table(["job", "wall s", "CPU s", "largest process, MB"], rows)


def compare_memory(scratch: Path, records: int) -> None:
    """Small images, since it is the number of records that could make memory grow."""
    rows = []
    for count in (records, 10 * records):
        source = make(scratch / "small", 8, "raw", count)
        cost = repack(source, **ALL_AT_ONCE)
        rows.append([f"{count:,}", cost.cpu, round(cost.peak_mb)])
        shutil.rmtree(source)
    print_table(["records, shuffled and split anew", "CPU s", "largest process, MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=200_000, help="in the smaller dataset of the memory test")
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as scratch:
        time_jobs(Path(scratch))
        compare_memory(Path(scratch), records)


if __name__ == "__main__":
    main()
