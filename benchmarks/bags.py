"""Times reading a bag in each format beside reading the same vectors and coordinates from HDF5.

    python -m benchmarks.bags [--slides 1000]

It also gives the time and memory that opening a cohort's bags takes, which go by its index alone.
Files are in the page cache. HDF5 is timed at its quickest, as one contiguous array, and with a chunk for each vector.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import apache_beam as beam
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.datasets import ReadDrawn, slide_batch
from benchmarks.measure import measure, print_table
from imaging_io import open_dataset
from imaging_io.dataset.shards import SHARD_FORMATS
from pipelines.local_runner import LocalRunner
from transforms.core.batch import Batch
from transforms.output.write import WriteDataset
from transforms.slides.settings import SlideSettings

SLIDES, PER_SLIDE, PER_SHARD, WIDTH, REPEATS = 2, 8000, 400, 1024, 15


def vectors_of(slide: int, shard: int) -> np.ndarray:
    return np.random.default_rng([slide, shard]).random((PER_SHARD, WIDTH), np.float32)


def shard_batch(number: int) -> Batch:
    """A slide is written in several units, as a real one is. An image of one pixel stands for none."""
    slide, shard = divmod(number, PER_SLIDE // PER_SHARD)
    batch = slide_batch(slide, (shard + 1) * PER_SHARD, [np.zeros((1, 1, 1), np.uint8)])
    pairs = zip(batch.samples[-PER_SHARD:], vectors_of(slide, shard), strict=True)
    samples = tuple(sample.with_array("embedding", vector) for sample, vector in pairs)
    return replace(batch, samples=samples, unit=f"{number:020x}")


def make_bags(folder: Path, format: str) -> Path:
    settings = SlideSettings(input="none", output=folder, encoding="raw", format=format)
    with beam.Pipeline(LocalRunner()) as pipeline:
        numbers = pipeline | beam.Create(range(SLIDES * PER_SLIDE // PER_SHARD))
        numbers | ReadDrawn(settings, shard_batch) | WriteDataset(settings)
    return folder


def hdf5_reader(folder: Path, bags: list[dict], chunks: tuple[int, int] | None) -> Callable[[int], object]:
    folder.mkdir()
    for slide, bag in enumerate(bags):
        with h5py.File(folder / f"{slide}.h5", "w") as file:
            file.create_dataset("features", data=bag["embedding"], chunks=chunks)
            file["coords"] = bag["coordinates"]

    def read(slide: int) -> object:
        with h5py.File(folder / f"{slide}.h5") as file:
            return file["features"][:], file["coords"][:]

    return read


def least_ms(readers: dict[str, Callable[[int], object]]) -> dict[str, float]:
    """CPU time for a bag. The readers take turns, so that a busy spell hurts all alike."""
    times = dict.fromkeys(readers, float("inf"))
    for _ in range(REPEATS):
        for name, read in readers.items():
            started = time.process_time()
            for slide in range(SLIDES):
                read(slide)
            times[name] = min(times[name], 1000 * (time.process_time() - started) / SLIDES)
    return times


def repeat_index(source: Path, folder: Path, slides: int) -> Path:
    """A dataset's index and manifest, as if it had this many slides, named as TCGA's are. It has no shards."""
    manifest, names, shards = open_dataset(source).manifest, [], []
    index = pa.concat_tables(pq.read_table(source / name) for name in manifest.index)
    (folder / "index").mkdir(parents=True)
    for copy in range(slides // SLIDES):
        rows, prefix = index, f"TCGA-{copy:07}-01Z-00-DX1.{copy:026}-"
        for column in ("id", "slide_id", "group", "source", "shard"):
            rows = rows.set_column(
                rows.column_names.index(column), column, pc.utf8_replace_slice(rows[column], 0, 0, prefix)
            )
        names.append(f"index/{copy}.parquet")
        pq.write_table(rows, folder / names[-1])
        shards += [replace(shard, path=prefix + shard.path) for shard in manifest.splits["train"]]
    replace(manifest, index=tuple(names), splits={"train": tuple(shards)}).write(str(folder))
    return folder


def opening_cost(source: Path, slides: int) -> list[object]:
    folder = repeat_index(source, source.with_name(f"cohort-{slides}"), slides)
    cost = measure([sys.executable, "-c", f"import imaging_io; imaging_io.open_dataset({str(folder)!r}).bags('train')"])
    return [slides, f"{slides * PER_SLIDE:,}", cost.cpu, round(cost.peak_mb)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=1000)
    most = parser.parse_args().slides
    with tempfile.TemporaryDirectory() as scratch:
        bags = {format: open_dataset(make_bags(Path(scratch, format), format)).bags() for format in SHARD_FORMATS}
        same = list(bags["parquet"])
        peers = {
            "HDF5, contiguous": hdf5_reader(Path(scratch, "contiguous"), same, None),
            "HDF5, chunked": hdf5_reader(Path(scratch, "chunked"), same, (1, WIDTH)),
        }
        times = least_ms(peers | {format: one.__getitem__ for format, one in bags.items()})
        opening = [opening_cost(Path(scratch, "tfrecord"), slides) for slides in (most // 10, most)]
    header = [f"{PER_SLIDE} vectors of {WIDTH}", "CPU ms", *(f"times {peer} (target 1.5)" for peer in peers)]
    print_table(header, [[name, ms, *(ms / times[peer] for peer in peers)] for name, ms in times.items()])
    print_table(["opening the bags of slides", "vectors", "CPU s", "peak MB"], opening)


if __name__ == "__main__":
    main()
