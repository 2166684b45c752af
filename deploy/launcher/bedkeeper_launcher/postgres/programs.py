"""Finds the machine's PostgreSQL programs. Run as a module, it prints their folder or how to install them."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path

from bedkeeper_common.launch_error import LaunchError

SETTING = "BEDKEEPER_POSTGRES_BIN"
OLDEST_VERSION = 15

# Debian and Homebrew keep each version's programs off the PATH.
_VERSIONED_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "opt/homebrew/opt/postgresql@*/bin",
    "usr/local/opt/postgresql@*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql@*/bin",
)
_HOMEBREW_VERSION = 17


def find_programs(version: int | None = None) -> Path:
    """The folder of initdb and postgres. `version` is that of existing data, which no other major version can read."""
    seen = []
    for found, folder in installed():
        if version in (None, found):
            return folder
        seen.append(found)
    if version and max(seen, default=0) > version:
        raise LaunchError(
            f"PostgreSQL {version} wrote this lab's data, and {max(seen)} is what was found {_where()}. Move the lab "
            f"to it with `bedkeeperd upgrade-postgres`, which needs the programs of {version} once more."
        )
    raise _not_found(f"{version}, which wrote this lab's data," if version else f"{OLDEST_VERSION} or newer", version)


def newest_programs() -> tuple[int, Path]:
    if found := list(installed()):
        return max(found, key=itemgetter(0))
    raise _not_found(f"{OLDEST_VERSION} or newer")


def installed(folders: Iterable[Path] | None = None) -> Iterator[tuple[int, Path]]:
    """The servers in these folders, or in the usual ones, with their versions."""
    return _installed(_candidates("initdb") if folders is None else folders, "postgres", "initdb")


def find_clients(version: int) -> tuple[int, Path]:
    """The oldest pg_dump, pg_restore and psql that know this version, since older ones cannot read what newer write."""
    found = _installed(_candidates("pg_dump"), "pg_dump", "pg_restore", "psql")
    if fitting := [each for each in found if each[0] >= version]:
        return min(fitting, key=itemgetter(0))
    raise _not_found(f"{version} or newer, with pg_dump, pg_restore and psql,", version)


def usual_folders(program: str) -> Iterator[Path]:
    # Beside the interpreter is where a conda environment has it, and where `make` links the one it installs.
    for path in (Path(sys.executable).parent, None):
        for name in dict.fromkeys(("initdb", program)):
            if found := shutil.which(name, path=path):
                yield Path(found).resolve().parent
    if pg_config := shutil.which("pg_config"):
        yield Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip()).absolute()
    for pattern in _VERSIONED_FOLDERS:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _candidates(program: str) -> Iterable[Path]:
    return [Path(setting).absolute()] if (setting := os.environ.get(SETTING)) else usual_folders(program)


def _installed(folders: Iterable[Path], *programs: str) -> Iterator[tuple[int, Path]]:
    for folder in folders:
        if all(shutil.which(folder / name) for name in programs):
            banner = subprocess.run([folder / programs[0], "--version"], capture_output=True, text=True).stdout
            if (match := re.search(r"\(PostgreSQL\) (\d+)", banner)) and int(match[1]) >= OLDEST_VERSION:
                yield int(match[1]), folder


def _where() -> str:
    return f"in {os.environ[SETTING]}, which {SETTING} names" if os.environ.get(SETTING) else "on this machine"


def _not_found(wanted: str, version: int | None = None) -> LaunchError:
    """Where the version matters the commands name it, since a system's usual one may be another."""
    debian, conda = (f"postgresql-{version}", f"postgresql={version}") if version else ("postgresql", "postgresql")
    return LaunchError(
        f"PostgreSQL {wanted} was not found {_where()}. Install it:\n"
        f"  Debian, Ubuntu:  sudo apt-get install {debian}\n"
        f"  conda-forge:     conda install -c conda-forge {conda}\n"
        f"  Homebrew:        brew install postgresql@{version or _HOMEBREW_VERSION}\n"
        f"Or set {SETTING} to the folder that holds initdb and postgres, "
        "or use a server of your own with --database-url."
    )


if __name__ == "__main__":
    try:
        print(find_programs())
    except LaunchError as error:
        sys.exit(str(error))
