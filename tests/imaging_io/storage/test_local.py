import os

import pytest

from imaging_io import storage


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_the_disk_is_asked_for_files_before_their_turn(tmp_path, monkeypatch):
    lengths, asked = {str(tmp_path / str(number)): number for number in range(100)}, {}
    for path in lengths:
        storage.write_bytes(path, b"")

    def note(file, start, length, advice):
        assert (start, advice) == (0, os.POSIX_FADV_WILLNEED)
        asked[os.readlink(f"/proc/self/fd/{file}")] = length

    monkeypatch.setattr(os, "posix_fadvise", note)
    furthest = list(storage.map_files(lambda _: max(asked.values()), lengths))
    assert furthest == [min(number + 31, 99) for number in range(100)]
    assert asked == {path: length for path, length in lengths.items() if length}


def test_a_file_that_has_gone_fails_only_in_its_turn(tmp_path):
    storage.write_bytes(present := str(tmp_path / "present"), b"here")
    found = storage.map_files(storage.read_bytes, {present: 4, str(tmp_path / "gone"): 4})
    assert next(found) == b"here"
    with pytest.raises(FileNotFoundError):
        next(found)
