"""Finds the machine's PostgreSQL programs. Run as a module, it prints their folder or how to install them."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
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
_INSTALL = f"""\
  Debian, Ubuntu:  sudo apt-get install postgresql
  conda-forge:     conda install -c conda-forge postgresql
  Homebrew:        brew install postgresql@17
Or set {SETTING} to the folder that holds initdb and postgres, or use a server of your own with --database-url."""


def find_programs(version: int | None = None) -> Path:
    """The folder of initdb and postgres. `version` is that of existing data, which no other major version can read."""
    for folder in _candidates():
        found = _version_in(folder)
        if found is not None and found >= OLDEST_VERSION and version in (None, found):
            return folder
    wanted = f"{version}, which wrote this lab's data," if version else f"{OLDEST_VERSION} or newer"
    where = f"in {os.environ[SETTING]}, which {SETTING} names" if os.environ.get(SETTING) else "on this machine"
    raise LaunchError(f"PostgreSQL {wanted} was not found {where}. Install it:\n{_INSTALL}")


def _candidates() -> Iterator[Path]:
    if setting := os.environ.get(SETTING):
        yield Path(setting).absolute()
        return
    # Beside the interpreter is where a conda environment has it, and where `make` links the one it installs.
    for path in (Path(sys.executable).parent, None):
        if initdb := shutil.which("initdb", path=path):
            yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        yield Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip()).absolute()
    for pattern in _VERSIONED_FOLDERS:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _version_in(folder: Path) -> int | None:
    if not all(shutil.which(folder / name) for name in ("initdb", "postgres")):
        return None
    banner = subprocess.run([folder / "postgres", "--version"], capture_output=True, text=True).stdout
    match = re.search(r"\(PostgreSQL\) (\d+)", banner)
    return int(match[1]) if match else None


if __name__ == "__main__":
    try:
        print(find_programs())
    except LaunchError as error:
        sys.exit(str(error))
