from types import SimpleNamespace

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
