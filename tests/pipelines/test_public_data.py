"""Whole commands on buckets with rules of access. No search for credentials leaves loopback: see `without_cloud`."""

import gzip

from imaging_io import storage
from pipelines import demo_slides, dicom, wsi
from tests.dicom_files import write_series
from tests.jobs import run_job
from tests.object_stores import object_store, upload


def test_a_manifest_of_public_series_needs_no_credentials(tmp_path):
    for number in range(3):
        write_series(tmp_path / "in" / str(number), number, slices=2)
    with object_store("s3") as store:
        upload(tmp_path / "in", store.root)
        store.proxy.access = "public"
        (manifest := tmp_path / "cohort.s5cmd").write_text(f"cp {store.root}/0/* .\ncp {store.root}/2/* .\n")
        output = run_job(dicom, tmp_path / "out", input=manifest, s3_endpoint_url=store.proxy.url)
    assert len(output.records) == 4


def test_a_paid_bucket_with_a_zipped_table(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    demo_slides.write_svs(tmp_path / "in" / "a.svs", demo_slides.draw_tissue(768, 768))
    with object_store("gs") as store:
        upload(tmp_path / "in", f"{store.root}/in")
        storage.write_bytes(f"{store.root}/labels.csv", gzip.compress(b"slide_id,grade\na,high\n"))
        store.proxy.access, store.proxy.gzipped = "requester pays", {"labels.csv"}
        flags = {"input": f"{store.root}/in", "labels_csv": f"{store.root}/labels.csv", **store.options}
        run_job(wsi, tmp_path / "out", expect=1, **flags)
        assert "--requester_pays" in capsys.readouterr().err
        output = run_job(wsi, tmp_path / "out", requester_pays=True, stain="none", **flags)
    assert {record["grade"] for record in output.records} == {"high"}
