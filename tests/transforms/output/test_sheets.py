import csv
import io
from types import SimpleNamespace

from imaging_io.dataset.ledger import COLUMNS, write_sources_csv
from transforms.output.report.sources import MAX_LISTED, review_sources
from transforms.output.sheets import sheets_of
from transforms.output.troubles import Troubles

ROWS = [{"source": f"/scans/{n}", "status": "ok", "reason": "", "stamp": [n]} for n in range(10_000)]
for row in ROWS[3990::20]:
    row.update(status="failed", reason="truncated", detail="Cut", damaged=9, dropped_blur=100)
ROWS[1].update(warning="Tilted")
ROWS[1501].update(damaged=2, dropped_blur=3)
ROWS[5001].update(status="skipped", reason="localizer")
ROWS[9001].update(status="skipped", reason="localizer", dropped_blur=4)


def test_a_review_spans_sheets_whose_columns_differ():
    sheets = list(sheets_of(ROWS))
    assert len({tuple(sheet.names) for sheet in sheets}) > 1
    review = review_sources(SimpleNamespace(folder=""), SimpleNamespace(facts={"runs": []}), sheets)
    assert [row["source"] for row in review.listed["failed"]] == [row["source"] for row in ROWS[3990::20][:MAX_LISTED]]
    assert review.dropped == {"blur": 7, "damaged": 2} and review.skipped == {"localizer": 2}
    assert review.skipped_examples == {
        "localizer": {"source": "/scans/5001", "status": "skipped", "reason": "localizer"}
    }


def test_troubles_are_counted_over_all_sheets():
    problems = sorted(["failed", row["source"], "Cut"] for row in ROWS[3990::20])[:20]
    assert Troubles.of(sheets_of(ROWS)) == Troubles({"localizer": 2}, warned=1, damaged=2, problems=problems)


def test_sheets_with_other_columns_make_one_table_whatever_their_cells_hold():
    odd = {"source": 'a,"b"\r\n\udce9', "status": "failed", "records": 0, "detail": "=1+1", "warning": "x\r\n"}
    sheets = [*sheets_of([odd]), *sheets_of([{"source": "c", "mpp": 0.25, "warning": ""}])]
    names = [*COLUMNS, "mpp", "warning"]
    write_sources_csv(stream := io.BytesIO(), names, (sheet.as_csv(names) for sheet in sheets))
    assert list(csv.reader(io.StringIO(stream.getvalue().decode(), newline=""))) == [
        names,
        ['a,"b"\r\n\\udce9', "failed", "0", "", "'=1+1", "", "x\r\n"],
        ["c", "", "", "", "", "0.25", ""],
    ]
