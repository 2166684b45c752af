"""Packs a folder of tests. The same files give the same bytes, whatever their times and owners."""

from __future__ import annotations

import io
import os
import shutil
import stat
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from bedkeeper.contract.bundles import MAX_FILES, MAX_PACKED, MAX_UNPACKED, require_size
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper.resources.ignored_tests import ENVIRONMENT_MARKS, tests_in
from bedkeeper.transport.cancellation import raise_if_cancelled

_LEFT_OUT = GitIgnoreSpec.from_lines(
    [".git", "__pycache__/", "*.py[co]", ".hypothesis/", ".tox/", ".nox/", ".*_cache/"]
)
# A folder that holds one of these is a virtual environment or a cache, whatever its name.
_MARKS = (*ENVIRONMENT_MARKS, "CACHEDIR.TAG")
# The system by which an archive's modes are read. The default is the one that packs it.
_UNIX = 3


@dataclass(frozen=True)
class Packed:
    content: bytes
    # Test files that are not in it: each one's path in the folder, and the rule that left it out.
    left_out: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _IgnoreFile:
    path: Path
    # The folder that its patterns start from.
    base: Path
    spec: GitIgnoreSpec


def pack(path: Path) -> Packed:
    """A folder or a Python file as a zip archive. Any other file, such as an archive or a workbook, as it is."""
    try:
        if path.is_dir():
            return _packed_folder(path.resolve())
        if path.suffix == ".py":
            return Packed(_zipped({path.name: path}))
        with path.open("rb") as file:
            require_size(len(content := file.read(MAX_PACKED + 1)))
        return Packed(content)
    except OSError as error:
        raise InvalidArgument(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InvalidArgument(f"A file's name in {path} is not UTF-8. Rename it.") from error


def _packed_folder(root: Path) -> Packed:
    found = list(_walk(root, root, _rules_above(root)))
    content = _zipped({path.relative_to(root).as_posix(): path for path, rule in found if not rule})
    tests = {test.relative_to(root).as_posix(): rule for path, rule in found if rule for test in tests_in(path)}
    return Packed(content, {_printable(name): _printable(tests[name]) for name in sorted(tests)})


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _zipped(files: Mapping[str, Path]) -> bytes:
    if not files:
        raise InvalidArgument("There is nothing to pack: the folder is empty, or git ignores all of it.")
    if len(files) > MAX_FILES or sum(file.stat().st_size for file in files.values()) > MAX_UNPACKED:
        raise LimitExceeded(f"A bundle holds at most {MAX_FILES:,} files and 512 MiB. Leave some out with .gitignore.")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            raise_if_cancelled()
            member = zipfile.ZipInfo(name)
            member.create_system = _UNIX
            member.compress_type = zipfile.ZIP_DEFLATED
            member.external_attr = (
                stat.S_IFREG | (0o755 if files[name].stat().st_mode & stat.S_IXUSR else 0o644)
            ) << 16
            with files[name].open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target)
            require_size(buffer.tell())
    require_size(buffer.tell())
    return buffer.getvalue()


def _walk(folder: Path, root: Path, above: list[_IgnoreFile]) -> Iterator[tuple[Path, str]]:
    """Each file that is to be packed, and each file or folder that is left out, with the rule that says so."""
    rules = above + _rules_in(folder, ".gitignore")
    for path in folder.iterdir():
        if rule := _rule_against(path, root, rules):
            yield path, rule
            continue
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root)):
            raise InvalidArgument(
                f"{path} is a link to something other than a file in the folder. Copy it, or ignore it."
            )
        if path.is_dir():
            yield from _walk(path, root, rules)
        elif path.is_file():
            yield path, ""


def _rule_against(path: Path, root: Path, rules: list[_IgnoreFile]) -> str:
    if _LEFT_OUT.match_file(path.name + "/" * path.is_dir()):
        return f"{path.name} is never packed"
    if ignoring := _ignoring(path, rules):
        return f"{os.path.relpath(ignoring.path, root)} ignores it"
    if path.is_dir() and (mark := next((mark for mark in _MARKS if (path / mark).exists()), None)):
        return f"{path.name} holds {mark}, so it counts as an environment or a cache"
    return ""


def _ignoring(path: Path, rules: list[_IgnoreFile]) -> _IgnoreFile | None:
    """The nearest ignore file with a matching pattern decides."""
    slash = "/" if path.is_dir() and not path.is_symlink() else ""
    for file in reversed(rules):
        if (is_ignored := file.spec.check_file(path.relative_to(file.base).as_posix() + slash).include) is not None:
            return file if is_ignored else None
    return None


def _rules_above(root: Path) -> list[_IgnoreFile]:
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return []
    between = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    rules = _rules_in(top, ".git/info/exclude") + [
        rule for folder in between for rule in _rules_in(folder, ".gitignore")
    ]
    # A folder that is asked for by name is wanted, even if the repository ignores it.
    return [] if root != top and _ignoring(root, rules) else rules


def _rules_in(folder: Path, name: str) -> list[_IgnoreFile]:
    if not (file := folder / name).is_file():
        return []
    try:
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        return [_IgnoreFile(file, folder, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise InvalidArgument(f"Cannot follow {file}: {error}.") from error
