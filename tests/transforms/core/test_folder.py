import pytest

from imaging_io.errors import UsageError
from transforms.core.folder import delete_files, list_files, refuse_foreign_files


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_only_a_folder_of_our_own_files_is_taken(tmp_path):
    touch(tmp_path, "scores/ours", "notes.txt")
    refuse_foreign_files(str(tmp_path), {"scores/ours", "notes.txt"}.__contains__)
    with pytest.raises(UsageError, match=r"did not write, such as .*notes\.txt"):
        refuse_foreign_files(str(tmp_path), {"scores/ours"}.__contains__)
    with pytest.raises(UsageError, match="is a file"):
        refuse_foreign_files(str(tmp_path / "notes.txt"), lambda _: True)


def test_deleting_leaves_no_empty_folder(tmp_path):
    touch(tmp_path, "a/b/stale", "c/stale", "c/kept")
    delete_files([f"{tmp_path}/a/b/stale", f"{tmp_path}/c/stale"])
    assert list_files(str(tmp_path)) == {"c/kept"}
    assert not (tmp_path / "a").exists()
