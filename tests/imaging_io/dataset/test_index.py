import pyarrow as pa

from imaging_io.dataset.index import run_starts


def test_a_run_ends_where_any_column_changes_or_a_value_is_absent():
    rows = pa.table({"group": pa.chunked_array([["a"], list("aabbbb")]), "label": [0, 0, 1, 1, None, 1, 1]})
    assert run_starts(rows).tolist() == [0, 2, 3, 4, 5]
    assert run_starts(rows[:1]).tolist() == [0] and run_starts(rows[:0]).tolist() == []
