"""What a gateway offers of a job's folder and of its output, whatever the job has done to them."""

import io
import os
import shutil

import pytest

from bedkeeper.contract import job_files as limits
from bedkeeper_common.file_index import entries_in
from bedkeeper_gateway.server.masking import Mask
from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_gateway.tasks.out_folder import OutFolder


@pytest.fixture
def files(tmp_path):
    (files := TaskFiles(tmp_path / "private", tmp_path / "work")).create()
    (tmp_path / "host").mkdir()
    (tmp_path / "host/file").write_text("secret")
    return files


@pytest.fixture
def out(files):
    return files.report.parent


def problems(folder):
    return {entry.path: entry.problem for entry in entries_in(io.BytesIO(b"".join(folder.index())))}


def test_a_file_past_a_limit_is_named_and_not_cut(files, out, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES", 2)
    for name in "acd":
        (out / name).write_text(name)
    with (out / "b").open("wb") as sparse:
        sparse.truncate(limits.MAX_BYTES)
    (out / "/".join(["x" * 250] * 6)).mkdir(parents=True)
    found = problems(folder := OutFolder(files, os.getuid()))
    assert (found["a"], "16 GiB" in found["b"], found["c"], "2 files" in found["d"]) == ("", True, "", True)
    assert "1,024 bytes" in found["/".join(["x" * 250] * 5)]
    assert (b"".join(folder.contents(0)), b"".join(folder.contents(1))) == (b"ac", b"c")
    folder.remove_indexed()
    assert [(out / name).exists() for name in "abcd"] == [False, True, False, True]


def test_an_index_that_is_full_says_so(files, out, monkeypatch):
    monkeypatch.setattr(limits, "MAX_INDEX_BYTES", 500)
    for name in "abcdefg":
        (out / name).touch()
    assert list(problems(OutFolder(files, os.getuid()))) == ["a", "b", "."]


@pytest.mark.parametrize("swapped", ["sub/file", "sub", "."])
@pytest.mark.parametrize("when", ["before the index", "after the index"])
def test_a_link_leads_to_no_file_of_the_host(files, out, tmp_path, swapped, when):
    (out / "sub").mkdir()
    (out / "sub/file").write_text("normal")
    (tmp_path / "host/sub").symlink_to(tmp_path / "host")
    folder = OutFolder(files, os.getuid())
    if when == "after the index":
        assert problems(folder) == {"sub/file": ""}
    shutil.move(out / swapped, tmp_path / "moved")
    (out / swapped).symlink_to(tmp_path / "host" / ("file" if swapped == "sub/file" else ""))
    if when == "before the index":
        assert (list(problems(folder)), all(problems(folder).values())) == ([swapped], True)
    assert b"".join(folder.contents(0)).strip(b"\0") == b""
    folder.remove_indexed()
    assert (tmp_path / "host/file").exists()


def test_a_hard_link_to_another_users_file_is_not_read(files, out, tmp_path):
    (out / "hard").hardlink_to(tmp_path / "host/file")
    assert "another user" in problems(OutFolder(files, os.getuid() + 1))["hard"]


@pytest.mark.parametrize("most", [1, 3, 100])
def test_no_way_of_writing_or_reading_the_output_shows_a_part_of_a_secret(tmp_path, most):
    mask, path, seen = Mask(["hunter2", "2bé", ""]), tmp_path / "output", b""
    written = "a hunter2bé hunt hunter2 hunte".encode()
    for length in range(len(written) + 2):
        path.write_bytes(written[:length])
        while chunk := mask.read(path, len(seen), most, may_grow=length <= len(written)):
            seen += chunk
    assert seen == b"a ********** hunt ******* hunte"
