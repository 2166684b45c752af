"""Which of the host's files a job can see. What is not listed is out of its sight."""

import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/sys"),
    # What /etc points to, for the names of hosts and users, and for certificates.
    *("/etc/resolv.conf", "/run/systemd/resolve", "/var/lib/sss/pipes", "/var/lib/ca-certificates"),
)


@dataclass(frozen=True)
class VisibleFiles:
    """No path in it is, or holds, a secret."""

    readable: list[Path]
    writable: list[Path]
    # Symbolic links in a folder that is shown only in part. They lead only to what is shown anyway.
    links: list[Path]

    @classmethod
    def of(
        cls, readable: Iterable[Path], writable: Iterable[Path], secrets: Iterable[Path], private: Iterable[Path]
    ) -> Self:
        """A `private` path is hidden unless it is itself named. A path named inside a hidden folder is shown."""
        to_read, to_write = _with_targets(readable), _with_targets(writable)
        hidden = {_real(each) for each in secrets} | ({_real(each) for each in private} - to_read - to_write)
        reads, writes = ({part for root in roots for part in _without(root, hidden)} for roots in (to_read, to_write))
        links = {each for each in reads | writes if each.is_symlink() and each not in to_read | to_write}
        # A named link is shown through the folder that it is in, if that is shown in part.
        links |= {each for each in to_read if each.is_symlink() and each.parent in to_read - reads}
        return cls(
            _outermost(reads - links, reads | writes), _outermost(writes - links, writes), _outermost(links, reads)
        )


def needed_to_run(command: Sequence[str], env: Mapping[str, str]) -> list[Path]:
    """The system, this Python, the folders that the environment searches, and the files that the command names."""
    python = [sys.prefix, sys.base_prefix, *sys.path[0 if sys.flags.safe_path else 1 :]]
    searched = [each for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") for each in env.get(name, "").split(":")]
    named = [word for word in command if "{" not in word]
    paths = [Path(each) for each in (*_SYSTEM, *python, *searched, *named) if each.startswith("/")]
    # A package in /opt keeps its libraries beside its programs.
    programs = [Path(each) for each in named[:1] if each.startswith("/")]
    programs += map(_real, programs.copy())
    return paths + [Path(*each.parts[:3]) for each in programs if each.parts[1:2] == ("opt",)]


def not_world_readable(folder: Path) -> Iterator[Path]:
    """What only some users may read. The gateway's user may be one of them, and is if it is root."""
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            try:
                mode = os.lstat(path := f"{parent}/{name}").st_mode
            except OSError:
                continue
            if not mode & stat.S_IROTH:
                yield Path(path)
                if name in folders:
                    folders.remove(name)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _with_targets(paths: Iterable[Path]) -> set[Path]:
    return {each for path in paths if os.access(path, os.F_OK) for each in (path, _real(path))}


def _without(path: Path, hidden: Collection[Path]) -> Iterator[Path]:
    """A folder with a secret in it is shown entry by entry. To cover the secret would not outlast its next save."""
    real = _real(path)
    if real in hidden:
        return
    inside = [each for each in hidden if each.parts[: len(real.parts)] == real.parts]
    if not inside:
        yield path
    elif os.access(path, os.R_OK | os.X_OK):
        ways_in = {each.parts[len(real.parts)] for each in inside}
        for entry in path.iterdir():
            yield from _without(entry, inside) if entry.name in ways_in else [entry]


def _outermost(paths: set[Path], shown: set[Path]) -> list[Path]:
    # As tuples, since making a Path of each parent takes longer than all else before a job starts.
    folders = {each.parts for each in shown}
    return sorted(path for path in paths if not any(path.parts[:n] in folders for n in range(1, len(path.parts))))
