"""Masks and boxes stay on their pixels through a repack."""

import numpy as np
import pytest

from imaging_io import open_dataset
from pipelines import repack, wsi
from tests.annotation_files import feature, points, square, write_geojson
from tests.jobs import run_job
from tests.slide_files import picture, write_svs


@pytest.mark.parametrize(
    ("made_with", "marks", "flags"),
    [
        ({"roi": "boxes"}, ["boxes", "box_classes"], {"format": "parquet", "encoding": "raw", "layout": "chw"}),
        ({"sample_at": "objects"}, ["boxes", "box_classes"], {"format": "webdataset", "encoding": "png"}),
        ({"roi": "mask"}, ["mask"], {"encoding": "raw", "layout": "chw"}),
    ],
)
def test_new_labels_folds_and_encodings_leave_them_as_they_are(tmp_path, made_with, marks, flags):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate("ab"):
        write_svs(tmp_path / f"in/{name}.svs", picture(256, 256, seed))
        drawn = points("mitosis", [40, 50], [60 + seed, 40]), feature("Tumor", square(30, 150, 50))
        write_geojson(tmp_path / f"drawn/{name}.geojson", *drawn)
    (tmp_path / "labels.csv").write_text("slide,patient,grade\na,1,low\nb,2,high\n")
    plain = {"input": tmp_path / "in", "tissue_filter": "none", "sample_size": 64, "stain": "none"}
    old = run_job(wsi, tmp_path / "old", annotations=tmp_path / "drawn", **plain, **made_with)
    new = run_job(
        repack, tmp_path / "new", input=old.folder, labels_csv=tmp_path / "labels.csv", folds=2, shuffle=True, **flags
    )
    before = {record["id"]: record for record in old.records}
    assert sorted(record["id"] for record in new.records) == sorted(before)
    assert any(np.any(record[marks[0]]) for record in before.values())
    for record in new.records:
        image = np.moveaxis(record["image"], 0, -1) if "layout" in flags else record["image"]
        assert np.array_equal(image, before[record["id"]]["image"])
        for name in (*marks, "region"):
            assert np.array_equal(record[name], before[record["id"]][name]), name
    assert open_dataset(new.folder).features[marks[-1]] == open_dataset(old.folder).features[marks[-1]]
