import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.datasets import load_iris

from imaging_io import open_dataset
from pipelines import pca, wsi
from pipelines.demo_slides import LABS, draw_tissue, write_svs
from tests.classic import standardized_pca
from tests.jobs import run_job
from tests.small_datasets import slide_records, write_dataset
from transforms.kernels.descriptors import reduce_pixels
from transforms.pca import plot, table_sources
from transforms.pca.model import Model

ROWS = np.random.default_rng(0).standard_normal((300, 4)) @ np.random.default_rng(1).standard_normal((4, 4))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Many small pieces, and no drawing but in the tests of the plot."""
    monkeypatch.setattr(table_sources, "_PIECE_BYTES", 5000)
    monkeypatch.setattr(table_sources, "_PART_VALUES", 400)
    monkeypatch.setattr(plot, "draw_plot", lambda *_: b"")


def run(output, **flags):
    run_job(pca, output, **flags)
    return pq.read_table(output / "scores"), json.loads((output / "model.json").read_text())


def assert_scores(table, expected):
    scores = np.column_stack([table[f"pc{number + 1}"] for number in range(expected.shape[1])])
    np.testing.assert_allclose(scores * np.sign(scores[0] * expected[0]), expected, rtol=0, atol=1e-9)


def write_csv(path, header, rows, delimiter=","):
    path.write_text("\n".join(delimiter.join(map(str, row)) for row in ([header] if header else []) + list(rows)))
    return path


def test_iris_as_scikit_learn_has_it(tmp_path, capsys, monkeypatch):
    monkeypatch.undo()
    iris = load_iris()
    rows = [[*row, kind] for row, kind in zip(iris.data, iris.target, strict=True)]
    table = write_csv(tmp_path / "iris.csv", ["a", "b", "c", "d", "Kind"], rows)
    scores, model = run(tmp_path / "out", input=table, color_by="kind")
    assert model["explained_variance_ratio"] == pytest.approx([0.72962445, 0.22850762], abs=5e-9)
    assert_scores(scores, standardized_pca(iris.data, 2)[0])
    assert scores.column_names == ["pc1", "pc2", "row", "Kind"] and scores["Kind"].to_pylist() == iris.target.tolist()
    assert "Columns: a, b, c, d\n" in capsys.readouterr().out
    pixels = np.asarray(Image.open(tmp_path / "out" / "pca.png").convert("RGB"))
    for colour in ((31, 119, 180), (255, 127, 14), (44, 160, 44)):
        assert (pixels == colour).all(axis=2).any()
    assert [path.name for path in (tmp_path / "out" / "_work").glob("*")] == []


def test_the_uci_copy_of_iris_which_has_no_header(tmp_path):
    rows = load_iris().data.copy()
    rows[[34, 37]] = 4.9, 3.1, 1.5, 0.1
    scores, model = run(tmp_path / "out", input=write_csv(tmp_path / "iris.data", None, [[*r, "Iris"] for r in rows]))
    assert model["explained_variance_ratio"] == pytest.approx([0.72770452, 0.23030523], abs=5e-9)
    assert np.abs(scores["pc1"][:3]) == pytest.approx([2.25698063, 2.07945912, 2.36004408], abs=5e-9)


def test_a_csv_in_pieces_keeps_positions_and_the_types_of_other_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("imaging_io.tables.rows._BLOCK_BYTES", 2000)
    cells = [
        [f"{n:03}", *(str(v).replace(".", ",") for v in row), n if n < 299 else "0,5"] for n, row in enumerate(ROWS)
    ]
    cells[7][2], cells[250][1] = "", "high"
    table = write_csv(tmp_path / "t.csv", ["pc1", "a", "b", "c", "d", "age"], cells, ";")
    scores, model = run(tmp_path / "out", input=table, columns="a,b,c,d", missing="drop", components=3, workers=2)
    kept = np.delete(np.arange(300), [7, 250])
    assert len(list((tmp_path / "out" / "scores").iterdir())) > 3
    assert_scores(scores, standardized_pca(ROWS[kept], 3)[0])
    assert (scores["row"].to_pylist(), model["dropped_rows"]) == (kept.tolist(), 2)
    assert scores["input_pc1"][0].as_py() == "000" and scores["age"][-2:].to_pylist() == [298.0, 0.5]


def test_a_folder_of_parquet_with_a_vector_column_and_a_model_applied_to_new_rows(tmp_path):
    table = pa.table({"name": list(map(str, range(300))), "first": ROWS[:, 0], "embedding": ROWS[:, 1:].tolist()})
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "_SUCCESS").touch()
    pq.write_table(table[:170], tmp_path / "in" / "0.parquet", row_group_size=40)
    pq.write_table(table[170:], tmp_path / "in" / "1.parquet")
    scores, model = run(tmp_path / "out", input=tmp_path / "in")
    assert_scores(scores, standardized_pca(ROWS, 2)[0])
    assert model["columns"] == ["first", "embedding[0]", "embedding[1]", "embedding[2]"]
    assert scores["name"].to_pylist() == list(map(str, scores["row"].to_pylist()))
    by_hand = (ROWS - model["mean"]) / model["scale"] @ np.transpose(model["components"])
    np.testing.assert_allclose(scores["pc2"], by_hand[:, 1], atol=1e-12)

    pq.write_table(table[5:6].select(["embedding", "first"]), tmp_path / "new.parquet")
    applied, _ = run(tmp_path / "new", input=tmp_path / "new.parquet", model=tmp_path / "out" / "model.json")
    assert applied["pc1"].to_pylist() == pytest.approx([by_hand[5, 0]], abs=1e-12)


def test_wide_rows_merge_through_files_that_are_then_swept(tmp_path):
    rows = np.random.default_rng(0).standard_normal((60, 400))
    pq.write_table(pa.table({"v": rows.tolist()}), tmp_path / "t.parquet", row_group_size=20)
    assert_scores(run(tmp_path / "out", input=tmp_path / "t.parquet", workers=2)[0], standardized_pca(rows, 2)[0])
    assert not (tmp_path / "out" / "_work").exists()


def test_overwrite_leaves_only_the_new_scores_and_a_failed_fit_leaves_the_old(tmp_path):
    output = tmp_path / "out"
    pq.write_table(pa.table({"v": ROWS.tolist()}), tmp_path / "t.parquet", row_group_size=100)
    run(output, input=tmp_path / "t.parquet")
    run_job(pca, output, expect=2, input=tmp_path / "t.parquet")
    run_job(pca, output, expect=2, input=write_csv(tmp_path / "one.csv", "ab", [[1, 2]]), mode="overwrite")
    assert len(pq.read_table(output / "scores")) == Model.read(str(output)).fitted_rows == 300

    scores, model = run(
        output, input=write_csv(tmp_path / "t.csv", "abcd", ROWS[:9]), mode="overwrite", standardize=False
    )
    centred = ROWS[:9] - ROWS[:9].mean(axis=0)
    assert_scores(scores, centred @ np.linalg.svd(centred)[2][:2].T)
    assert model["scale"] == [1] * 4


@pytest.mark.parametrize("name", ["notes.txt", "model.json"])
def test_others_files_are_never_overwritten(tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    run_job(pca, tmp_path / "out", expect=2, input=write_csv(tmp_path / "t.csv", "abcd", ROWS[:9]), mode="overwrite")
    assert (tmp_path / "out" / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("a,b\n1,2\n\n3,\n5,1\n", {}, "row 4, column b: the cell is missing"),
        ("a,b\n1,2\nabc,4\n5,1\n", {}, "row 3, column a: the cell ('abc') is not a finite number"),
        ('a,b\n1,"1,200"\n2,900\n', {}, "row 2, column b: the cell has a comma"),
        ("a,b\n1,2\n3,5\n", {"components": 3}, "more than the 2 column(s)"),
        ("a,b\n1,2\n3,\n", {"missing": "drop"}, "at least two complete rows"),
        ("a,b\n", {}, "no rows"),
        ("name,a,b\nx,1,2\ny,3,5\nTotal,4,7\n", {}, "row 4, says 'Total'"),
        ("a,b\n1,2\n1,2\n", {}, "Every column is constant"),
        ("a,b\n1e200,2\n-1e200,3\n", {}, "Column a has numbers too large"),
        ("a,b\nx,y\nz,w\n", {}, "no numeric column"),
        ("width,b\n1,2\n", {"color_by": "widht"}, "Did you mean width?"),
        ("400,402,404\n0.3,0.1,0.2\n0.5,0.2,0.2\n", {}, "--header=true"),
        ("a,b\n1,2\n", {"model": "nowhere.json"}, "--model: there is no"),
        (
            {"v": [[1.0, 2.0], [1.0, 3.0], [2.0]]},
            {},
            "row 2 (from 0), column v: the cell is missing or not a list of 2",
        ),
        ({"a": [1, None, 3], "b": [1.0, 2.0, 4.0]}, {}, "row 1 (from 0), column a"),
        ({"v": [[0.0] * 2561] * 2}, {}, "the limit is 2,560"),
        ("PAR1 cut short", {}, "cannot be read as Parquet"),
    ],
)
def test_bad_input_gets_a_message_that_names_the_cause(tmp_path, capsys, content, flags, cause):
    if isinstance(content, str):
        (tmp_path / "table").write_text(content)
    else:
        pq.write_table(pa.table(content), tmp_path / "table")
    run_job(pca, tmp_path / "out", expect=2, input=tmp_path / "table", **flags)
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out" / "model.json").exists()


def test_a_dataset_is_fitted_on_train_and_projected_whole(tmp_path):
    write_dataset(tmp_path / "data", slide_records())
    scores, model = run(tmp_path / "out", input=tmp_path / "data", features="pixels", color_by="grade")
    dataset = open_dataset(tmp_path / "data")
    pixels = {record["id"]: reduce_pixels(record["image"]) for record in dataset}
    train = np.array([pixels[name] for name in dataset.split("train").index["id"].to_pylist()])
    assert (model["fitted_rows"], sorted(scores["id"].to_pylist())) == (25, sorted(pixels))
    np.testing.assert_allclose(model["mean"], train.mean(axis=0))
    expected = Model.read(str(tmp_path / "out")).transform(
        np.array([pixels[name] for name in scores["id"].to_pylist()])
    )
    assert_scores(scores, expected)
    assert_scores(run(tmp_path / "again", input=tmp_path / "data", model=tmp_path / "out")[0], expected)


def test_two_labs_separate_unless_their_stain_is_normalised(tmp_path):
    (tmp_path / "slides").mkdir()
    for lab in LABS:
        write_svs(tmp_path / "slides" / f"{lab}.svs", draw_tissue(1536, 1280, 0, lab))
    gaps = {}
    for stain in ("none", "macenko"):
        run_job(wsi, tmp_path / stain, input=tmp_path / "slides", stain=stain, sample_size=128)
        scores, _ = run(tmp_path / f"{stain}-pca", input=tmp_path / stain, color_by="slide_id")
        points, north = np.column_stack([scores["pc1"], scores["pc2"]]), np.array(scores["slide_id"]) == "north"
        gaps[stain] = np.linalg.norm((points[north].mean(axis=0) - points[~north].mean(axis=0)) / points.std(axis=0))
    assert gaps["none"] > 1.5 and gaps["macenko"] < 0.4


@pytest.mark.parametrize(
    ("components", "values"),
    [(1, ["$x^$", "_hidden", None]), (2, [f"slide {n}" for n in range(95)]), (2, [None, *range(40)])],
)
def test_any_column_can_colour_the_plot(monkeypatch, tmp_path, components, values):
    monkeypatch.undo()
    points = {f"pc{number + 1}": ROWS[: len(values), number] for number in range(components)}
    model = Model(("a", "b"), np.zeros(2), np.ones(2), np.eye(2)[:components], np.array([0.7, 0.3]), 9)
    (tmp_path / "pca.png").write_bytes(plot.draw_plot(pa.table(points | {"by": values}), model, "by", 10**6))
    assert Image.open(tmp_path / "pca.png").size == (1100, 506)
