"""A volume that two writers share, or two patients."""

from dataclasses import replace

import numpy as np

import pipelines
from imaging_io.nifti.slices import Slices
from pipelines import dicom
from tests.dicom_files import noise, write_dicom
from tests.jobs import Output, run_job
from tests.nifti_files import LPS, phantom, write_nifti
from transforms import HounsfieldRescale, ListInputs, NiftiSettings, ReadNifti, Resize, Window, WriteDataset


def test_two_writers_share_one_decoding(tmp_path, monkeypatch):
    image, read, log = phantom()[0], Slices.read, tmp_path / "log"
    write_nifti(tmp_path / "in/a.nii", image, LPS)

    def logged(*arguments):
        with log.open("a") as stream:
            stream.write("read\n")
        return read(*arguments)

    def build(pipeline, settings):
        volumes = pipeline | ListInputs(settings) | ReadNifti(settings) | HounsfieldRescale(settings) | Resize(settings)
        centred = replace(settings, output=str(tmp_path / "centred"), center="100")
        volumes | "Plain" >> WriteDataset(settings)
        volumes | Window(centred) | "Centred" >> WriteDataset(centred)

    monkeypatch.setattr(Slices, "read", logged)
    settings = NiftiSettings(input=str(tmp_path / "in"), output=str(tmp_path / "plain"), unit="volume", workers=1)
    assert pipelines.run(build, settings) == 0
    assert log.read_text().split() == ["read"]
    for name, shift in (("plain", 0), ("centred", 100)):
        np.testing.assert_array_equal(Output(tmp_path / name).records[0]["image"][..., 0], image.T - shift)


def test_all_files_of_a_copy_that_was_cut_into_patches_are_skipped(tmp_path):
    for number, at in np.ndindex(2, 4):
        ids = {"StudyInstanceUID": f"1.2.{number}", "SeriesInstanceUID": f"1.2.{number}.1", "PatientID": f"P{number}"}
        write_dicom(tmp_path / f"ct/{number}/{number}-{at}.dcm", noise(at), z=at, **ids)
    flags = {"unit": "volume", "patch_size": "4x8x8", "folds": 2}
    output = run_job(dicom, tmp_path / "out", input=tmp_path / "ct", **flags)
    assert sorted(output.verdicts.values()) == [("ok", "")] * 4 + [("skipped", "duplicate")] * 4
