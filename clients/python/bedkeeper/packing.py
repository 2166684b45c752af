"""Packs a folder of tests. The same files give the same bytes, whatever their times and owners."""

import io
import shutil
import stat
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from pathspec import GitIgnoreSpec

from bedkeeper.bundles import MAX_FILES, MAX_PACKED, MAX_UNPACKED, require_size
from bedkeeper.errors import InvalidArgument, LimitExceeded

_LEFT_OUT = GitIgnoreSpec.from_lines(
    [".git", "__pycache__/", "*.py[co]", ".hypothesis/", ".tox/", ".nox/", ".*_cache/"]
)
# A folder that holds one of these is a virtual environment or a cache, whatever its name.
_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")

_Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(path: Path) -> bytes:
    """A folder or a Python file as a zip archive. Any other file, such as an archive or a workbook, as it is."""
    try:
        if path.is_dir():
            root = path.resolve()
            return _zipped({file.relative_to(root).as_posix(): file for file in _files(root, root, _rules_above(root))})
        if path.suffix == ".py":
            return _zipped({path.name: path})
        with path.open("rb") as file:
            require_size(len(content := file.read(MAX_PACKED + 1)))
        return content
    except OSError as error:
        raise InvalidArgument(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InvalidArgument(f"A file's name in {path} is not UTF-8. Rename it.") from error


def _zipped(files: Mapping[str, Path]) -> bytes:
    if not files:
        raise InvalidArgument("There is nothing to pack: the folder is empty, or git ignores all of it.")
    if len(files) > MAX_FILES or sum(file.stat().st_size for file in files.values()) > MAX_UNPACKED:
        raise LimitExceeded(f"A bundle holds at most {MAX_FILES:,} files and 512 MiB. Leave some out with .gitignore.")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            member = zipfile.ZipInfo(name)
            member.compress_type = zipfile.ZIP_DEFLATED
            member.external_attr = (
                stat.S_IFREG | (0o755 if files[name].stat().st_mode & stat.S_IXUSR else 0o644)
            ) << 16
            with files[name].open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target)
            require_size(buffer.tell())
    require_size(buffer.tell())
    return buffer.getvalue()


def _files(folder: Path, root: Path, above: _Rules) -> Iterator[Path]:
    rules = above + _rules_in(folder, ".gitignore")
    for path in folder.iterdir():
        if _LEFT_OUT.match_file(path.name + "/" * path.is_dir()) or _is_ignored(path, rules):
            continue
        if path.is_dir() and any((path / mark).exists() for mark in _MARKS):
            continue
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root)):
            raise InvalidArgument(
                f"{path} is a link to something other than a file in the folder. Copy it, or ignore it."
            )
        if path.is_dir():
            yield from _files(path, root, rules)
        elif path.is_file():
            yield path


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """The nearest file that has a word on it decides."""
    slash = "/" if path.is_dir() and not path.is_symlink() else ""
    said = (spec.check_file(path.relative_to(base).as_posix() + slash).include for base, spec in reversed(rules))
    return next((each for each in said if each is not None), False)


def _rules_above(root: Path) -> _Rules:
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return []
    between = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    rules = _rules_in(top, ".git/info/exclude") + [
        rule for folder in between for rule in _rules_in(folder, ".gitignore")
    ]
    # A folder that is asked for by name is wanted, even if the repository ignores it.
    return [] if root != top and _is_ignored(root, rules) else rules


def _rules_in(folder: Path, name: str) -> _Rules:
    if not (file := folder / name).is_file():
        return []
    try:
        return [(folder, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", "surrogateescape").splitlines()))]
    except ValueError as error:
        raise InvalidArgument(f"Cannot follow {file}: {error}.") from error
