"""A tiny case of each kind of job, for the tests that run them all on another runner."""

import importlib
from typing import NamedTuple

import numpy as np
import pytest

from tests.annotation_files import feature, square, write_geojson
from tests.dicom_files import write_series
from tests.encoders import save_timm
from tests.nifti_files import LPS, ras, write_nifti
from tests.pipelines.test_export import embed
from tests.slide_files import picture, write_svs


class Case(NamedTuple):
    job: str
    input: str  # a folder of `write_inputs`, or the name of the case whose output this one reads
    flags: str

    @property
    def has_encoder(self):
        return "--encoder" in self.flags

    def arguments(self, root, local):
        """`root` holds the inputs. A model is always in the `local` copy of that folder, and is saved on first use."""
        if self.has_encoder and not (local / "model").exists():
            save_timm(local / "model")
        return [f"--input={root}/{self.input}", *(word.format(root=root, local=local) for word in self.flags.split())]

    def run(self, *arguments):
        assert importlib.import_module(f"pipelines.{self.job}").main(list(arguments)) == 0


_SLIDES = "--tissue_filter=none --stain=none --group_by=slide --encoder={local}/model --store=embedding,mask"
CASES = {
    "slide-masks-and-embeddings": Case("wsi", "slides", _SLIDES + " --annotations={root}/outlines --roi=mask"),
    "ct-masks": Case("dicom", "ct", "--annotations={root}/ct-labels"),
    "nifti-masks": Case("nifti", "nifti", "--annotations={root}/nifti-labels --unit=volume"),
    "bag-export": Case("export", "colours/bags", "--to=trident"),
    "volume-export": Case("export", "nifti-masks", "--to=nifti"),
    "repack": Case("repack", "nifti-masks", "--format=parquet"),
    "pca": Case("pca", "colours/bags", "--components=2"),
}


def case_names(but=()):
    """For `parametrize`."""
    names = (name for name in CASES if name not in but)
    return [pytest.param(name, marks=pytest.mark.frameworks if CASES[name].has_encoder else ()) for name in names]


def write_inputs(folder):
    (folder / "colours").mkdir()
    embed(folder / "colours", "ab")  # vectors that need no model
    (folder / "slides").mkdir()
    for number in (1, 2):
        write_svs(folder / f"slides/{number}.svs", picture(128, 96, number))
        write_geojson(folder / f"outlines/{number}.geojson", feature("Tumor", square(10 * number, 20, 50)))
        labels = np.random.default_rng(number).integers(0, 3, (16, 16, 4), np.uint8)
        write_series(folder / "ct", number, PixelSpacing=[1, 1])
        write_nifti(folder / f"ct-labels/1.2.{number}.1.nii.gz", labels, LPS @ ras((1, 1, 2)))
        write_nifti(folder / f"nifti/case{number}.nii.gz", labels.astype(np.int16) * 100 - 1000)
        write_nifti(folder / f"nifti-labels/case{number}.nii.gz", labels)


def local_output(folder, name):
    """Runs the case, and any that it reads, on the local runner. Each runs once."""
    if (case := CASES[name]).input in CASES:
        local_output(folder, case.input)
    if not (output := folder / name).exists():
        case.run(*case.arguments(folder, folder), f"--output={output}", "--workers=1")
    return output
