"""Times each loader beside a bare decode loop in its framework, and the writing of each format beside TFRecord's.

    python -m benchmarks.loaders

The bare loops read shards in order and give an image and one label, as the loaders do here while shuffling.
"""

import functools
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg

from benchmarks.datasets import ct_images, make_dataset, slide_batch, tissue_images
from benchmarks.measure import print_table
from imaging_io import open_dataset
from imaging_io.dataset.shards import SHARD_FORMATS, write_shard
from transforms.output.records import to_records
from transforms.slides.settings import SlideSettings

BATCH, REPEATS = 32, 15
SLIDES, PER_SLIDE = 8, 256


def race(*runs: Callable[[], object]) -> list[tuple[float, float]]:
    """The least CPU and wall seconds of each, taking turns so that a busy spell hurts all alike."""
    times = np.empty((REPEATS, len(runs), 2))
    for repeat in range(REPEATS):
        for number, run in enumerate(runs):
            started = time.process_time(), time.perf_counter()
            run()
            times[repeat, number] = np.subtract((time.process_time(), time.perf_counter()), started)
    return times.min(axis=0).tolist()


def drain(batches: Iterable[Any]) -> None:
    if sum(len(labels) for _, labels in batches) != SLIDES * PER_SLIDE:
        raise SystemExit("A loader lost records.")


def bare_tensorflow(folder: Path, encoding: str, like: np.ndarray) -> Any:
    import tensorflow as tf

    spec = {"image": tf.io.FixedLenFeature([], tf.string), "grade": tf.io.FixedLenFeature([], tf.int64)}
    decode = {
        "jpeg": functools.partial(tf.io.decode_jpeg, dct_method="INTEGER_ACCURATE"),
        "png": tf.io.decode_png,
        "raw": lambda data: tf.reshape(tf.io.decode_raw(data, like.dtype), like.shape),
    }[encoding]

    def parse(data: Any) -> Any:
        example = tf.io.parse_single_example(data, spec)
        return decode(example["image"]), example["grade"]

    files = sorted(map(str, folder.glob("train/*")))
    return tf.data.TFRecordDataset(files).map(parse, num_parallel_calls=tf.data.AUTOTUNE)


def bare_torch(folder: Path, encoding: str, like: np.ndarray) -> Any:
    """Holds each image's place in its tar file and its label in memory, so that only reading and decoding remain."""
    import torch

    decode = {
        "jpeg": simplejpeg.decode_jpeg,
        "png": imagecodecs.png_decode,
        "raw": lambda data: np.frombuffer(data, like.dtype)[-like.size :].reshape(like.shape).copy(),
    }[encoding]
    shards = {}
    for path in sorted(folder.glob("train/*")):
        with tarfile.open(path) as archive:
            members = archive.getmembers()
            labels = [json.load(archive.extractfile(member))["grade"] for member in members[::2]]
            shards[path] = list(zip(members[1::2], labels, strict=True))

    class Bare(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            for path, records in shards.items():
                with open(path, "rb") as file:
                    for member, label in records:
                        data = os.pread(file.fileno(), member.size, member.offset_data)
                        yield torch.from_numpy(decode(data)).permute(2, 0, 1), label

    return Bare()


def torch_loaders(folders: dict[str, Path], encoding: str, like: np.ndarray) -> list[Any]:
    import torch

    torch.set_num_threads(1)
    ours = open_dataset(folders["tfrecord"]).to_torch("train", label="grade")
    return [
        torch.utils.data.DataLoader(one, BATCH) for one in (bare_torch(folders["webdataset"], encoding, like), ours)
    ]


def tensorflow_loaders(folders: dict[str, Path], encoding: str, like: np.ndarray) -> list[Any]:
    ours = open_dataset(folders["tfrecord"]).to_tensorflow("train", label="grade")
    return [one.batch(BATCH) for one in (bare_tensorflow(folders["tfrecord"], encoding, like), ours)]


def _compare(loaders: Iterable[Any]) -> list[object]:
    bare, ours = race(*(functools.partial(drain, loader) for loader in loaders))
    shares = [f"{theirs / mine:.0%}" for theirs, mine in zip(bare, ours, strict=True)]
    return [*(1000 * cpu / (SLIDES * PER_SLIDE) for cpu, _ in (bare, ours)), *shares]


def writing_costs(folder: Path, images: list[np.ndarray], encoding: str) -> list[float]:
    """Encoding and writing alone. A job also reads and transforms, which brings the formats closer still."""
    settings, batch = SlideSettings(input="none", output=folder, encoding=encoding), slide_batch(0, 100, images)

    def write(format: str) -> None:
        write_shard(format, str(folder / "shard"), *to_records(batch, settings))
        os.remove(folder / "shard")

    costs = race(*(functools.partial(write, format) for format in SHARD_FORMATS))
    return [1000 * cpu / len(batch.samples) for cpu, _ in costs]


def main() -> None:
    tissue, windows = tissue_images(), ct_images()
    hounsfield = list(np.random.default_rng(0).integers(-1024, 3072, (4, 512, 512, 1), np.int16))
    kinds = {
        "JPEG": (tissue, "jpeg"),
        "PNG": (tissue, "png"),
        "raw, 3 float channels": (windows, "raw"),
        "raw, 1 int16 channel": (hounsfield, "raw"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        header = ["images", *(f"{format}, CPU ms a record" for format in SHARD_FORMATS)]
        print_table(header, [[name, *writing_costs(Path(scratch), *kind)] for name, kind in kinds.items()])
        # All are made before a framework is imported, since the runner forks.
        folders = {
            name: {
                format: make_dataset(Path(scratch, f"{number}-{format}"), *kind, SLIDES, PER_SLIDE, format)
                for format in ("tfrecord", "webdataset")
            }
            for number, (name, kind) in enumerate(kinds.items())
        }
        # TensorFlow comes last, since it retunes malloc in a way that slows PyTorch's bare loop most.
        rows = [
            [framework, name, *_compare(loaders(folders[name], encoding, images[0]))]
            for framework, loaders in (("PyTorch", torch_loaders), ("TensorFlow", tensorflow_loaders))
            for name, (images, encoding) in kinds.items()
        ]
    speeds = [f"speed by {clock} time (target 90%)" for clock in ("CPU", "wall")]
    print_table(["framework", "images", "bare, CPU ms a record", "ours", *speeds], rows)


if __name__ == "__main__":
    main()
