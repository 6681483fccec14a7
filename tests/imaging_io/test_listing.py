import os

import pytest

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.listing import check_inputs, find_files, list_files

NAMES = ["a.svs", "B.SVS", "notes.xml", "old/c.svs", "old/deep/d [1].svs", "Smith, J/é.svs"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in NAMES:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(b"x")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "in"


def listed(folder, inputs, *args):
    return sorted(os.path.relpath(file.path, folder) for file in list_files(check_inputs(inputs.split(",")), *args))


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("in", NAMES),
        ("in,in/a.svs,./in/old/", NAMES),
        ("in/*.svs", ["B.SVS", "a.svs"]),
        ("in/**/*.svs", [name for name in NAMES if name != "notes.xml"]),
        ("in/o*", ["old/c.svs", "old/deep/d [1].svs"]),
        ("in/old/deep/d [1].svs", ["old/deep/d [1].svs"]),
        ("in/Smith, J", ["Smith, J/é.svs"]),
        ("in/a.svs, in/old/c.svs", ["a.svs", "old/c.svs"]),
    ],
)
def test_files_folders_and_globs(folder, inputs, expected):
    assert listed(folder, inputs) == sorted(expected)


def test_exclusions_and_the_output_are_left_out(folder):
    assert listed(folder, "in", ["*.xml", "deep", "in/a.svs"], "in/Smith, J") == ["B.SVS", "old/c.svs"]


def test_a_list_as_windows_saves_it(folder):
    text = f'# chosen\r\n\r\n"{folder}/Smith, J/é.svs"\r\n old/c.svs \r\nin/a.svs\r\n'
    (folder / "list.TXT").write_bytes(text.encode("utf-8-sig"))
    assert listed(folder, "in/list.TXT") == ["Smith, J/é.svs", "a.svs", "old/c.svs"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.svs\nlost.svs\n", "line 2: 'lost.svs' matches no file"),
        ("a.svs".encode("utf-16"), "not UTF-8"),
        ("a.svs".encode("utf-16-le"), "must be UTF-8"),
        (b"\n", "lists no file"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(folder, content, message):
    (folder / "list.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        listed(folder, "in/list.txt")


def test_one_entry_that_matches_nothing_is_an_error(folder):
    with pytest.raises(UsageError, match=r"\*\.ndpi matches no file"):
        listed(folder, "in/a.svs,in/*.ndpi")


def test_a_circle_of_links_ends(folder):
    (folder / "old" / "up").symlink_to(folder)
    assert listed(folder, "in") == sorted([*NAMES, "old/up"])


@pytest.mark.parametrize(("entry", "exclude"), [("in", ["old"]), ("in/*.svs", [])])
def test_a_folder_that_cannot_matter_is_not_entered(folder, monkeypatch, entry, exclude):
    entered, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: (entered.append(path), scandir(path))[1])
    assert list_files([str(folder.parent / entry)], exclude)
    assert str(folder) in entered and str(folder / "old") not in entered


def test_files_measured_later_are_the_same(folder):
    (folder / "link.svs").symlink_to(folder / "a.svs")
    (folder / "dangling.svs").symlink_to(folder / "none")
    at_once, unmeasured = list_files([str(folder)]), find_files([str(folder)], (), None)
    assert unmeasured != at_once and list(map(storage.measured, unmeasured)) == at_once
    os.remove(unmeasured[0])
    assert storage.measured(unmeasured[0]) == (unmeasured[0], 0, 0.0, "", "")
