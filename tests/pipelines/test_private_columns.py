from pipelines import dicom
from tests.cohorts import Series
from tests.jobs import run_job


def test_an_append_stores_the_same_columns_whatever_the_grown_table_holds(tmp_path, capsys):
    cohort, table = Series(tmp_path).add(1, 2), tmp_path / "labels.csv"
    table.write_text(
        "PatientID,Pt,x1,x2,Reader\nSECRET-1,John Smith,Alder,48392,Dr Moyo\nSECRET-2,Mary Jones,Birch,10293,Dr Aho\n"
    )
    flags = {"input": cohort.scans, "labels_csv": table, "keep_fraction": "Reader:Dr Aho=1"}
    run_job(dicom, cohort.output, **flags)
    assert "Stored labels: x1, Reader." in capsys.readouterr().out
    cohort.add(3)
    table.write_text(table.read_text() + "SECRET-3,Wei Zhang,Cedar,7,Dr Aho\n")
    output = run_job(dicom, cohort.output, mode="append", **flags)
    assert {record["x1"] for record in output.records} == {"Alder", "Birch", "Cedar"}
    written = b"".join(path.read_bytes() for path in cohort.output.rglob("*") if path.is_file())
    assert b"Smith" not in written and "x2" not in output.manifest["features"]
