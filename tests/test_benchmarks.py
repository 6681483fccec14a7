"""The benchmarks are run by hand, so these keep them from falling behind the code."""

import importlib
import pkgutil

import benchmarks
from benchmarks.datasets import make_dataset, tissue_images
from imaging_io import open_dataset
from pipelines import repack

NEEDS_A_PEER = {"stain_quality"}


def test_every_benchmark_imports():
    names = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - NEEDS_A_PEER
    assert {"slides", "dicom"} <= names
    for name in names:
        importlib.import_module(f"benchmarks.{name}")


def test_the_benchmarks_dataset_is_whole_and_can_be_split_anew(tmp_path):
    images = tissue_images(8)
    dataset = open_dataset(make_dataset(tmp_path / "out", images, "raw", slides=2, per_slide=3))
    dataset.verify()
    assert dataset.counts == {"train": 6}
    assert (dataset[1]["image"][1:] == images[1][1:]).all()
    assert repack.main([f"--input={dataset.folder}", f"--output={tmp_path / 'split'}", "--splits=a=0.5,b=0.5"]) == 0
    assert open_dataset(tmp_path / "split").counts == {"a": 3, "b": 3}
