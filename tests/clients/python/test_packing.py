import io
import os
import zipfile

import pytest

from bedkeeper import errors
from bedkeeper.resources.packing import pack


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def names_in(bundle):
    return zipfile.ZipFile(io.BytesIO(bundle.content)).namelist()


def test_what_git_ignores_environments_and_caches_are_left_out(tmp_path):
    ignores = {
        ".git/info/exclude": "*.mine",
        ".gitignore": "\ufeff*.log\r\n/suite/out/\r\n",
        "suite/a/.gitignore": "!keep.log",
    }
    kept = ["a/keep.log", "b/out/data", "test_ü.py"]
    left_out = ["x.log", "x.mine", "out/x", "env/pyvenv.cfg", "env/lib/x.py", "__pycache__/x.pyc", ".pytest_cache/x"]
    write(tmp_path, ignores | {f"suite/{name}": "" for name in kept + left_out})
    assert names_in(pack(tmp_path / "suite")) == ["a/.gitignore", *kept]
    assert names_in(pack(tmp_path / "suite/out")) == ["x"]


def test_test_files_that_are_left_out_are_named_with_their_rule(tmp_path):
    left_out = {
        "check_boot.py": "../.git/info/exclude ignores it",
        "env/test_mine.py": "env holds pyvenv.cfg, so it counts as an environment or a cache",
        "local/conftest.py": "../.gitignore ignores it",
        "local/deep/boot.robot": "../.gitignore ignores it",
        "sub/test_coverage.py": "sub/.gitignore ignores it",
        ".old_cache/flash_test": ".old_cache is never packed",
    }
    no_tests = ["local/settings.py", "local/test_run.log", "env/pyvenv.cfg", "env/lib/python3.11/test/test_os.py"]
    no_tests += [".tox/py/lib/site-packages/x/test_x.py", "__pycache__/test_it.cpython-311.pyc"]
    write(tmp_path, {".gitignore": "local/", ".git/info/exclude": "check_*"})
    write(tmp_path / "suite", dict.fromkeys([*left_out, *no_tests, "test_it.py"], ""))
    write(tmp_path / "suite", {"sub/.gitignore": "*coverage*", "check_boot.py": "class TestIt:\n  def test_it(_): 0"})
    packed = pack(tmp_path / "suite")
    assert (names_in(packed), packed.left_out) == (["sub/.gitignore", "test_it.py"], left_out)


def test_the_same_files_give_the_same_bytes(tmp_path):
    write(tmp_path, {"one/a.py": "a", "one/b.py": "b", "two/b.py": "b", "two/a.py": "a"})
    os.utime(tmp_path / "two/a.py", (1, 1))
    (tmp_path / "two/a.py").chmod(0o600)
    assert pack(tmp_path / "one") == pack(tmp_path / "two")


def test_what_cannot_be_packed_says_why(tmp_path):
    write(tmp_path, {"secret": "", "linked/a.py": "", "large/a": "", "empty/__pycache__/x": "", "file.zip": ""})
    (tmp_path / "linked/b").symlink_to(tmp_path / "secret")
    os.truncate(tmp_path / "large/a", 513 * 2**20)
    os.truncate(tmp_path / "file.zip", 33 * 2**20)
    for name, words in {
        "linked": "is a link",
        "large": "512 MiB",
        "empty": "nothing",
        "file.zip": "32 MiB",
        "no": "No such",
    }.items():
        with pytest.raises(errors.Refused, match=words):
            pack(tmp_path / name)
