import io
import os
import zipfile

import pytest

from bedkeeper import errors
from bedkeeper.packing import pack


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def names_in(bundle):
    return zipfile.ZipFile(io.BytesIO(bundle)).namelist()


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
