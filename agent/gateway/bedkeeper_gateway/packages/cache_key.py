"""Names an environment by all that it is built from."""

import codecs
import hashlib
import json
import os
import re
import site
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_INCLUDE = re.compile(r"\s*(?:--requirements?|--constraints?|-r|-c)[\s=]*(.+)")
_OPTION = re.compile(r"^\s*(?:--[\w-]+|-\w)[\s=]*")
_COMMENT = re.compile(r"(?:^|\s)#.*")


class _OutsideTheBundle(Exception):
    pass


def cache_key(user: str, requirements: Path, folders: Iterable[Path], settings: object) -> str | None:
    """None if the file refers to something that could change unseen, such as a list on a server."""
    bundle = requirements.parent
    try:
        files = _referred_to(requirements, bundle)
    except _OutsideTheBundle:
        return None
    content = {str(each.relative_to(bundle)): _digest(each) for each in files if each.is_file()}
    host = [sys.executable, sys.version, *(_listing(Path(each)) for each in site.getsitepackages())]
    made_from = [user, content, host, [_listing(each) for each in folders], settings]
    return hashlib.sha256(json.dumps(made_from, sort_keys=True).encode()).hexdigest()[:32]


def _referred_to(requirements: Path, bundle: Path) -> set[Path]:
    """It errs toward too many files, which costs only a new build."""
    lists, found = [requirements], {requirements}
    for file in lists:
        for line in (_COMMENT.sub("", each).strip() for each in re.sub(r"\\\r?\n", "", text_of(file)).splitlines()):
            included = _INCLUDE.fullmatch(line)
            if "$" in line or (included and "://" in line):
                raise _OutsideTheBundle
            for path in _paths_in(line, file.parent, bundle):
                if included and path.is_file() and path not in lists:
                    lists.append(path)
                # A project's build may read any file, such as a version beside its folder.
                is_project = any(os.access(path / name, os.F_OK) for name in _PROJECT_FILES)
                found |= {path, *(bundle if is_project else path).rglob("*")}
    return found


def _paths_in(line: str, folder: Path, bundle: Path) -> set[Path]:
    """A list is named from the folder of the file that names it, and a package from the bundle's."""
    named = re.split(r"\s+--|;|\[(?=[^/]*$)|#", _OPTION.sub("", line))[0]
    words = {named, re.sub(r"^[\w.-]+\s*(\[.*?\])?\s*@", "", _OPTION.sub("", line).split(";")[0].split(" --")[0])}
    words |= {re.split(r"\[(?=[^/]*$)|#", each)[0] for each in words}
    words = {re.sub(r"^(git\+)?file:(//)?", "", each.strip().strip("\"'")) for each in words}
    words |= set(map(unquote, words))
    paths = {Path(os.path.normpath(base / each)) for each in words if each for base in (folder, bundle)}
    paths = set(filter(os.path.exists, paths))
    if not all(each.is_relative_to(bundle) for each in paths):
        raise _OutsideTheBundle
    return paths


def text_of(file: Path) -> str:
    """Notepad and PowerShell write other encodings than UTF-8."""
    content = file.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _listing(folder: Path) -> Mapping[str, object]:
    """Installing a package, or copying a wheel, adds an entry or changes its time."""
    try:
        entries = [each for each in os.scandir(folder) if not each.is_dir() or each.name.endswith("-info")]
        return {each.name: each.stat(follow_symlinks=False).st_mtime_ns for each in entries}
    except OSError:
        return {}
