from types import SimpleNamespace

from imaging_io.dataset.ledger import read_troubled, write_ledger
from transforms.output.report.sources import MAX_LISTED, review_sources
from transforms.output.sheets import sheets_of

ROWS = [{"source": f"/scans/{n}", "status": "ok", "reason": "", "stamp": [n]} for n in range(10_000)]
for row in ROWS[3990::20]:
    row.update(status="failed", reason="truncated", dropped_blur=100)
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


def test_every_troubled_row_is_read_and_no_other(tmp_path):
    write_ledger(path := str(tmp_path / "ledger"), ROWS)
    assert list(read_troubled(path)) == [ROWS[n] for n in sorted([1, 1501, 5001, 9001, *range(3990, 10_000, 20)])]
