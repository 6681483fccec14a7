import pickle

import pytest

from imaging_io.errors import UsageError
from imaging_io.tables.spec import LabelSpec
from transforms.cohort.labels import read_labels


def write(path, rows):
    path.write_text("SOPInstanceUID,pe\n" + "".join(f"{number:060x},{number % 2}\n" for number in range(rows)))
    return LabelSpec((str(path),))


def test_no_table_is_still_a_side_input():
    assert read_labels(None).table() is None


def test_a_small_table_rides_in_the_side_input(tmp_path):
    sent = pickle.dumps(read_labels(write(tmp_path / "t.csv", 5)))
    (tmp_path / "t.csv").unlink()
    assert len(pickle.loads(sent).table()) == 5


def test_a_large_table_is_cheap_to_receive_and_built_once(tmp_path):
    sent = pickle.dumps(read_labels(write(tmp_path / "t.csv", 40_000)))
    assert len(sent) < 1000
    assert pickle.loads(sent).table() is pickle.loads(sent).table()
    assert len(pickle.loads(sent).table()) == 40_000


def test_workers_never_see_two_versions_of_a_table(tmp_path):
    labels = read_labels(write(tmp_path / "t.csv", 20_000))
    write(tmp_path / "t.csv", 20_001)
    with pytest.raises(UsageError, match="changed while the job ran"):
        labels.table()
