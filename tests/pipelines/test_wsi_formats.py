"""Every slide format, through the slide job."""

import os
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from imaging_io.slides import open_slide
from pipelines import wsi
from tests import slide_files as files
from tests.annotation_files import feature, square, write_geojson
from tests.jobs import run_job
from tests.object_stores import object_store, upload
from tests.slide_files import picture, psnr, reduced

PIXELS = picture(768, 512)
AS_STORED = {"stain": "none", "tissue_filter": "none", "encoding": "raw", "sample_size": 128}


def test_every_format_gives_the_same_samples(tmp_path):
    (folder := tmp_path / "in").mkdir()
    writers = {
        "aperio.svs": files.write_svs,
        "ome.ome.tif": files.write_ome,
        "philips.tiff": files.write_philips,
        "leica.scn": files.write_scn,
        "ventana.bif": files.write_bif,
        "mirax.mrxs": files.write_mrxs,
        "hamamatsu.vms": files.write_vms,
        "series": files.write_dicom_slide,
    }
    for name, write in writers.items():
        write(folder / name, PIXELS, mpp=0.25)
    Image.fromarray(PIXELS).save(folder / "plain.png")
    output = run_job(wsi, tmp_path / "out", input=folder, assume_mpp=0.25, **AS_STORED)

    assert list(Counter(record["slide_id"] for record in output.records).values()) == [6] * 9
    for record in output.records:
        x, y = np.subtract((record["x"], record["y"]), (512, 256) if record["slide_id"] == "leica" else 0)
        assert psnr(record["image"], reduced(PIXELS[y : y + 256, x : x + 256], 2)) > 33, record["slide_id"]
    assert output.verdicts.keys() == {path.name for path in folder.rglob("*") if path.is_file()}
    assert set(output.verdicts.values()) == {("ok", ""), ("skipped", "companion")}
    assert not any(b"patient-7" in path.read_bytes() for path in Path(output.folder).rglob("*") if path.is_file())


def test_companions_series_and_annotations_on_object_storage(tmp_path):
    (folder := tmp_path / "in").mkdir()
    files.write_mrxs(folder / "mirax.mrxs")
    files.write_vms(folder / "hamamatsu.vms")
    files.write_dicom_slide(folder / "series", PIXELS, table="none")
    files.write_scn(folder / "versa.scn", macro_inset=40)
    files.write_bif(folder / "dp200.bif", direction="LEFT")
    write_geojson(folder / "drawn/mirax.geojson", feature("Tumor", square(0, 0, 256)))
    flags = {"roi": "outside", "unannotated": "keep", **AS_STORED}
    local = run_job(wsi, tmp_path / "local", input=folder, annotations=folder / "drawn", **flags).records
    with object_store("s3") as store:
        upload(folder, url := f"{store.root}/in")
        remote = run_job(
            wsi, tmp_path / "remote", input=url, annotations=f"{url}/drawn", **flags, **store.options
        ).records
    assert len(local) == 5 * 24 - 4
    assert {r["id"]: r["image"].tobytes() for r in remote} == {r["id"]: r["image"].tobytes() for r in local}


def test_icc_is_applied_and_recorded(tmp_path):
    path = files.write_svs(tmp_path / "a.svs", PIXELS[:128, :128], codec="deflate", icc=files.swapped_profile())
    output = run_job(wsi, tmp_path / "out", input=path, icc="true", **AS_STORED)
    assert psnr(output.records[0]["image"], PIXELS[:128, :128, ::-1]) > 45
    assert output.sources["a.svs"]["icc"] == "sRGB"


def test_workers_never_close_a_handle_that_the_caller_opened(tmp_path):
    """Closing a Hamamatsu slide waits for its thread, which a forked worker does not have, and can crash it."""
    files.write_vms(tmp_path / "looked-at.vms", PIXELS, mpp=0.25)
    with open_slide([str(tmp_path / "looked-at.vms")]) as slide:
        caller = os.getpid()
        weakref.finalize(slide._source, lambda: os.getpid() == caller or os._exit(1))
    del slide
    (tmp_path / "in").mkdir()
    for number in range(9):
        files.write_scn(tmp_path / "in" / f"{number}.scn", PIXELS, mpp=0.25)
    assert len(run_job(wsi, tmp_path / "out", input=tmp_path / "in", **AS_STORED).records) == 54
