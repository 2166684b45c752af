"""Whatever a hub lists, and whatever is in the folder already, nothing is written outside it."""

import hashlib

import pytest

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import JobFile
from bedkeeper.resources import job_files

DIGEST = hashlib.sha256(b"new").hexdigest()


@pytest.fixture
def fetched(monkeypatch):
    offsets = []
    monkeypatch.setattr(job_files._Contents, "read", lambda _, offset, __: offsets.append(offset) or [b"new"])
    return offsets


def save(into, *paths):
    files = [JobFile(path=path, size=3, sha256=DIGEST, offset=3 * n) for n, path in enumerate(paths)]
    job_files.save_files(None, "12345678-job", files, into)
    return [file.path for file in files if not file.problem]


def test_nothing_is_written_outside_the_folder(tmp_path, fetched):
    into, outside = tmp_path / "into", tmp_path / "outside"
    for folder in (into, outside):
        folder.mkdir()
    (outside / "file").write_text("old")
    (into / "folder").symlink_to(outside)
    (into / "link").symlink_to(outside / "file")
    (into / "hard").hardlink_to(outside / "file")
    escaping = ["../outside/file", f"{outside}/file", "a/../../outside/file", "folder/file", "folder/a/b", "", "a\0"]
    assert save(into, *escaping, "link", "hard") == ["link", "hard"]
    assert [(each.name, each.read_text()) for each in outside.iterdir()] == [("file", "old")]
    assert ((into / "link").read_text(), len(fetched)) == ("new", 2)


def test_a_repeat_after_a_crash_fetches_only_what_is_missing_and_leaves_no_draft(tmp_path, fetched):
    for name, content in {"whole": "new", "stale": "old", ".bedkeeper-12345678-0000": "n"}.items():
        (tmp_path / name).write_text(content)
    assert (len(save(tmp_path, "whole", "stale", "missing")), fetched) == (3, [3, 6])
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == dict.fromkeys(
        ["whole", "stale", "missing"], "new"
    )
