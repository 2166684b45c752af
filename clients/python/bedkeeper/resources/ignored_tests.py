"""Finds the tests among what packing leaves out, since a suite that lacks some of its tests can pass."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_TEST_NAME = re.compile(r"(test.*|.*_tests?)\.(py|sh|exe)|test_[^.]*|[^.]*_tests?|conftest\.py|.*\.(robot|feature)")
# A project may tell pytest to collect files of any name.
_TEST_FUNCTION = re.compile(rb"^[ \t]*(async +)?def +test", re.MULTILINE)
_READ_BYTES = 1024 * 1024
# Installed packages come with tests of their own, which nobody means to run.
_INSTALLED = frozenset({".git", "site-packages", "node_modules"})
_OF_AN_ENVIRONMENT = frozenset({"bin", "include", "lib", "lib64", "libexec", "library", "pkgs", "scripts", "share"})
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def tests_in(path: Path) -> Iterator[Path]:
    """The file if it looks like a test, or those under a folder that do."""
    if path.name in _INSTALLED or (path.is_symlink() and path.is_dir()):
        return
    if not path.is_dir() and _is_test(path):
        yield path
    for folder, folders, files in os.walk(path):
        is_environment = any(mark in files + folders for mark in ENVIRONMENT_MARKS)
        folders[:] = [
            name
            for name in folders
            if name not in _INSTALLED and not (is_environment and name.lower() in _OF_AN_ENVIRONMENT)
        ]
        yield from filter(_is_test, (Path(folder, name) for name in files))


def _is_test(file: Path) -> bool:
    if _TEST_NAME.fullmatch(file.name):
        return True
    with suppress(OSError):
        if file.suffix == ".py" and file.is_file():
            with file.open("rb") as source:
                return bool(_TEST_FUNCTION.search(source.read(_READ_BYTES)))
    return False
