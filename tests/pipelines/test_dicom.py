"""The DICOM job's pixels and accounts."""

import shutil
from collections import Counter

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.pixels import apply_modality_lut

from imaging_io import open_dataset
from pipelines import dicom
from tests import classic
from tests.dicom_files import item, noise, write_dicom, write_series
from tests.jobs import run_job


def by_file(output):
    dataset = open_dataset(str(output.folder), accept_failed=True)
    found = {}
    for source, record in zip(dataset.index["source"].to_pylist(), dataset, strict=True):
        found.setdefault(source.rpartition("/")[2], []).append(record)
    return found


def frame_groups(z, slope, intercept):
    return item(
        PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])],
        PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=intercept)],
    )


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("messy") / "in"
    for name, z, number in (("a/up", 9, 1), ("b/down.DCM", -3, 2), ("a/middle.7", 3, 3)):
        write_dicom(folder / name, noise(number, low=-500), z=z, InstanceNumber=number, SpacingBetweenSlices=-6)
    write_dicom(folder / "a/fraction", noise(4), uid.JPEG2000Lossless, z=15, RescaleSlope=0.37, RescaleIntercept=-100.2)
    shutil.copy(folder / "a/up", folder / "b/up copy")
    cut = write_dicom(folder / "a/cut", noise(5), uid.JPEGLosslessSV1, z=6)
    cut.write_bytes(cut.read_bytes()[:-50])

    def alone(name, pixels, **elements):
        return write_dicom(
            folder / "a" / name, pixels, SeriesInstanceUID=uid.generate_uid(entropy_srcs=[name]), **elements
        )

    for seed in (6, 7):
        write_dicom(folder / f"a/twin{seed}", noise(seed), SeriesInstanceUID="1.7", SOPInstanceUID="1.8")
    lut = item(LUTDescriptor=[2000, 0, 16])
    lut.add_new("LUTData", "OW", (np.arange(2000, dtype="<u2") * 2).tobytes())
    alone("lut", noise(8, dtype="u2"), RescaleSlope=None, RescaleIntercept=None, ModalityLUTSequence=[lut])
    enhanced = {
        "SOPClassUID": uid.EnhancedCTImageStorage,
        "SharedFunctionalGroupsSequence": [item(PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.25])])],
        "PerFrameFunctionalGroupsSequence": [frame_groups(5, 1, -1000), frame_groups(1, 2, -500)],
        **dict.fromkeys(("RescaleSlope", "RescaleIntercept", "PixelSpacing", "ImagePositionPatient")),
    }
    alone("enhanced", noise(9, (2, 16, 16)), **enhanced)
    half = alone("half enhanced", noise(9, (2, 16, 16)), **enhanced)
    half.write_bytes(half.read_bytes()[:-50])
    alone("inverted", noise(10), PhotometricInterpretation="MONOCHROME1")
    alone("bright", noise(11, low=40000, high=50000, dtype="u2"))
    alone("no rescale", noise(), RescaleIntercept=None)
    alone("scout", noise(), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    (folder / "notes.xml").write_text("<notes/>")
    return folder, run_job(dicom, folder.parent / "out", expect=3, input=folder)


def test_each_file_of_a_messy_folder_has_one_row(messy):
    folder, output = messy
    assert sum(output.manifest["sources"].values()) == sum(path.is_file() for path in folder.rglob("*"))
    assert {name: verdict for name, verdict in output.verdicts.items() if verdict[0] != "ok"} == {
        "up copy": ("skipped", "duplicate"),
        "scout": ("skipped", "localizer"),
        "notes.xml": ("skipped", "not_dicom"),
        "cut": ("failed", "truncated"),
        "half enhanced": ("failed", "truncated"),
        "no rescale": ("failed", "no_rescale"),
        "bright": ("failed", "out_of_range"),
    }
    assert by_file(output).keys() == {name for name, verdict in output.verdicts.items() if verdict[0] == "ok"}


def test_default_output_is_pydicoms_rescaled_pixels(messy):
    folder, output = messy
    for name, records in by_file(output).items():
        if name != "enhanced":
            image = pydicom.dcmread(next(folder.rglob(name)))
            expected = np.rint(apply_modality_lut(image.pixel_array, image)).clip(-1024)
            assert records[0]["image"].dtype == np.int16
            assert np.array_equal(records[0]["image"][..., 0], expected), name


def test_each_enhanced_frame_has_its_own_rescale_and_place(messy):
    lower, upper = by_file(messy[1])["enhanced"]
    stored = noise(9, (2, 16, 16))
    assert [(r["frame"], r["slice_index"], list(r["spacing"])) for r in (lower, upper)] == [
        (1, 0, [0.5, 0.25]),
        (0, 1, [0.5, 0.25]),
    ]
    assert np.array_equal(lower["image"][..., 0], stored[1] * 2 - 500)
    assert np.array_equal(upper["image"][..., 0], stored[0] - 1000)


def test_slices_are_numbered_by_position_and_ids_are_unique(messy):
    found = by_file(messy[1])
    assert [found[name][0]["slice_index"] for name in ("down.DCM", "middle.7", "up", "fraction")] == [0, 1, 3, 4]
    assert {found[name][0]["stack"] for name in ("twin6", "twin7")} == {0, 1}
    assert max(Counter(record["id"] for record in messy[1].records).values()) == 1


def test_no_patient_detail_is_written(messy):
    for path in messy[1].folder.rglob("*"):
        assert not path.is_file() or b"secret" not in path.read_bytes().lower(), path
    assert "secret" not in str(open_dataset(str(messy[1].folder), accept_failed=True).index.to_pylist()).lower()


def test_the_report_shows_series_and_their_warnings(messy):
    page = (messy[1].folder / "report.html").read_text()
    assert all(text in page for text in ("Uneven gaps of 3 to 6 mm", "0.5 x 0.25 mm", "Histogram", "image/jpeg"))


def test_records_do_not_depend_on_workers_or_chunks(messy, tmp_path, monkeypatch):
    monkeypatch.setattr("transforms.dicom.series._CHUNK_FILES", 2)
    again = run_job(dicom, tmp_path / "out", expect=3, input=messy[0], workers=3)
    np.testing.assert_equal(again.records, messy[1].records)
    assert again.sources == messy[1].sources


@pytest.mark.frameworks
def test_the_rsna_preset_is_the_classic_recipe(tmp_path):
    import tensorflow as tf

    rows, expected = ["StudyInstanceUID,SeriesInstanceUID,SOPInstanceUID,pe_present_on_image,negative_exam_for_pe"], {}
    for study, shape in enumerate([(512, 512), (100, 300), (64, 64), (64, 64)]):
        for number in range(2):
            uids = [f"{study}e{kind:010}" for kind in (1, 2, 3 + number)]  # hex that a spreadsheet takes for numbers
            keywords = dict(zip(("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"), uids, strict=True))
            stored, slope = noise(study + 9 * number, shape, -2000, 3000), (1, 1.13)[number]
            with pydicom.config.disable_value_validation():
                path = tmp_path / "in" / f"{uids[2]}.dcm"
                write_dicom(path, stored, uid.JPEGLosslessSV1, z=number, PatientID=None, RescaleSlope=slope, **keywords)
            rows.append(f"{','.join(uids)},{number},0")
            expected[uids[2]] = classic.ct_slice(stored, slope, -1024), number
    (tmp_path / "train.csv").write_text("\n".join(rows))
    flags = {"labels_csv": tmp_path / "train.csv", "preset": "rsna", "splits": "train=0.5,test=0.5"}
    output = run_job(dicom, tmp_path / "out", input=tmp_path / "in", **flags)

    text, whole = tf.io.FixedLenFeature([], tf.string), tf.io.FixedLenFeature([], tf.int64)
    studies = {"train": set(), "test": set()}
    for split, members in studies.items():
        for data in tf.data.TFRecordDataset([str(path) for path in (output.folder / split).iterdir()]):
            record = tf.io.parse_single_example(
                data, {"image": text, "label": whole, "sop_uid": text, "study_uid": text}
            )
            image, label = expected.pop(record["sop_uid"].numpy().decode())
            assert np.abs(tf.reshape(tf.io.decode_raw(record["image"], tf.float32), (224, 224, 3)) - image).max() < 1e-5
            assert record["label"] == label
            members.add(record["study_uid"].numpy())
    assert not expected
    assert len(studies["train"]) == len(studies["test"]) == 2 and studies["train"].isdisjoint(studies["test"])


def test_neighbors_are_decoded_once_and_pass_over_a_broken_file(tmp_path, monkeypatch):
    from transforms.dicom import block

    files = write_series(tmp_path / "in", 0, slices=6)
    files[4].write_bytes(files[4].read_bytes()[:-1])
    read_stored = block.read_stored

    def logged(frames, outs):
        with (tmp_path / "log").open("a") as log:
            print(frames[0].path, file=log)
        read_stored(frames, outs)

    monkeypatch.setattr(block, "read_stored", logged)
    output = run_job(dicom, tmp_path / "out", 3, input=tmp_path / "in", neighbors=1, window="lung,0:500", size="16x20")
    assert sorted((tmp_path / "log").read_text().splitlines()) == list(map(str, files))
    for record, shown in zip(output.records, ([0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 3], [5, 5, 5]), strict=True):
        planes = [np.pad(noise(n) - 1024, ((0, 0), (2, 2)), constant_values=-1024) for n in shown]
        expected = [np.interp(plane, ends, (0, 1)) for plane in planes for ends in ((-1350, 150), (0, 500))]
        assert np.allclose(record["image"], np.dstack(expected), atol=1e-6)


def test_padding_leaves_no_halo(tmp_path):
    stored = np.full((40, 40), 4095, np.uint16)
    stored[5:-5, 5:-5] = 24
    write_dicom(tmp_path / "in" / "a", stored, PixelPaddingValue=("US", 4095))
    (record,) = run_job(
        dicom, tmp_path / "out", input=tmp_path / "in", spacing=3, size=16, interpolation="cubic"
    ).records
    assert record["image"].shape == (16, 16, 1) and list(record["spacing"]) == [3, 3]
    assert (record["image"].min(), record["image"][8, 8, 0]) == (-1024, -1000) and record["image"].max() < -990


def test_other_modalities_are_not_treated_as_hounsfield_units(tmp_path):
    bare = {"RescaleSlope": None, "RescaleIntercept": None, "WindowCenter": [1000.5, 7], "WindowWidth": [2001, 7]}
    write_dicom(tmp_path / "in" / "ct", noise())
    write_dicom(tmp_path / "in" / "mr", noise(1, low=-3000), Modality="MR", SeriesInstanceUID="1.5", **bare)
    flat = dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))
    radiograph = noise(2, (16, 8), high=60000, dtype="u2")
    write_dicom(
        tmp_path / "in" / "dx", radiograph, Modality="DX", PhotometricInterpretation="MONOCHROME1", **bare, **flat
    )

    plain = by_file(run_job(dicom, tmp_path / "plain", input=tmp_path / "in", modality="mr,DX", tags="Modality,Rows"))
    assert plain.keys() == {"mr", "dx"} and plain["dx"][0]["spacing"] is None
    assert (plain["dx"][0]["Modality"], plain["dx"][0]["Rows"]) == ("DX", 16)
    assert np.array_equal(plain["mr"][0]["image"][..., 0], noise(1, low=-3000))
    assert np.array_equal(plain["dx"][0]["image"][..., 0], 65535 - radiograph)

    flags = {"modality": "CT,DX", "window": "header", "size": 16, "encoding": "png"}
    output = run_job(dicom, tmp_path / "shown", 3, input=tmp_path / "in", **flags)
    expected = np.pad(255 - (radiograph / 2000).clip(0, 1) * 255, ((0, 0), (4, 4)))
    assert np.abs(output.records[0]["image"][..., 0] - expected).max() <= 0.501
    assert output.verdicts["ct"] == ("failed", "no_window")


def test_a_folder_without_dicom_is_refused(tmp_path, capsys):
    (tmp_path / "scans.zip").write_bytes(b"PK" * 100)
    run_job(dicom, tmp_path / "out", 2, input=tmp_path / "scans.zip")
    assert "holds no DICOM file" in capsys.readouterr().err


def test_the_real_files_as_one_input(sample_data, tmp_path):
    output = run_job(dicom, tmp_path / "out", input=sample_data / "dicom")
    dataset = open_dataset(str(output.folder))
    assert output.manifest["sources"] == {"ok": 105, "empty": 0, "skipped": 47, "failed": 0}
    assert len(dataset) == 105
    for source, record in list(zip(dataset.index["source"].to_pylist(), dataset, strict=True))[::4]:
        if "/series/" in source:
            image = pydicom.dcmread(source)
            assert np.array_equal(record["image"][..., 0], apply_modality_lut(image.pixel_array, image).clip(-1024))
