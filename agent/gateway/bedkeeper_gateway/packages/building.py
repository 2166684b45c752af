"""Builds an environment on top of this Python's. It runs inside the job's isolation, in a copy of the bundle.

uv sees only what is in the environment that it installs into. So each of the host's packages is put there as a
placeholder with no files, which uv counts as installed, and replaces if another version is needed.
"""

import re
import shlex
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from bedkeeper_gateway.packages.cache_key import text_of

_FOLDER_OF_WHEELS = re.compile(r"(?m)^[ \t]*(?:-f|--find-links)[ \t=]*([\w./~-]+)[ \t]*(?:[ \t]#.*)?\r?$")
_PLACEHOLDER = "PLACEHOLDER"
# Python reads the second line as a string. A plain first line could not hold a long path, or one with a space.
_SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from importlib.metadata import EntryPoint
if __name__ == "__main__":
    sys.exit(EntryPoint("", {target!r}, "").load()())
"""


def build(environment: Path, requirements: Path, uv_arguments: list[str]) -> int:
    """Leaves no environment if the host has all that is asked for."""
    _read_as_pip_does(requirements)
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    python = environment / "bin/python"
    of_host = _host_packages()
    for name, package in of_host.items():
        _add_placeholder(packages, name, package)
    options = ["--no-config", "--no-progress", "--color=never", "--no-python-downloads", "--link-mode=copy"]
    # An editable install would point into this copy of the bundle.
    options += ["--no-editable", "--compile-bytecode", f"--python={python}", f"--requirements={requirements}"]
    if code := subprocess.call([find_uv_bin(), "pip", "install", *options, *uv_arguments]):
        return abs(code)
    for marker in list(packages.glob(f"*.dist-info/{_PLACEHOLDER}")):
        shutil.rmtree(marker.parent)
    if not (installed := {canonicalize_name(each.name) for each in metadata.distributions(path=[str(packages)])}):
        shutil.rmtree(environment)
        return 0
    # Named to come last, after the paths that the new packages add.
    lines = [f"import site; site.addsitedir({each!a})\n" for each in site.getsitepackages()]
    (packages / "~host.pth").write_text("".join(lines))
    for name in of_host.keys() - installed:
        _add_scripts(python, of_host[name])
    return 0


def _read_as_pip_does(requirements: Path) -> None:
    """uv stops at a comment that is not UTF-8, or at a folder that is not there, even if the host has all it needs."""

    def if_there(line: re.Match[str]) -> str:
        if Path(line[1]).exists():
            return line[0]
        print(f"Passing over the wheel folder {line[1]}, which a job cannot see on this host.", flush=True)
        return ""

    requirements.write_text(_FOLDER_OF_WHEELS.sub(if_there, text_of(requirements)), encoding="utf-8")


def _host_packages() -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions():
        try:
            Version(package.version)
            found.setdefault(canonicalize_name(package.name), package)
        except (InvalidVersion, TypeError, KeyError):  # Some of a Linux distribution's are so, and would stop uv.
            continue
    return found


def _add_placeholder(packages: Path, name: str, package: metadata.Distribution) -> None:
    folder = packages / f"{name.replace('-', '_')}-{Version(package.version)}.dist-info"
    folder.mkdir()
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {package.version}"]
    lines += [f"Provides-Extra: {each}" for each in package.metadata.get_all("Provides-Extra", [])]
    lines += [f"Requires-Dist: {each}" for each in package.requires or () if _is_requirement(each)]
    files = {"METADATA": "\n".join(lines) + "\n", _PLACEHOLDER: "", "RECORD": ""}
    if origin := package.read_text("direct_url.json"):
        files["direct_url.json"] = origin
    files["RECORD"] = "".join(f"{folder.name}/{each},,\n" for each in files)
    for file, text in files.items():
        (folder / file).write_text(text, encoding="utf-8")


def _is_requirement(text: str) -> bool:
    try:
        Requirement(text)
    except InvalidRequirement:
        return False
    return True


def _add_scripts(python: Path, package: metadata.Distribution) -> None:
    """The host's own, such as `pytest`, name the host's Python, which does not see the new packages."""
    for entry in package.entry_points.select(group="console_scripts"):
        if not (script := python.parent / entry.name).exists():
            script.write_text(_SCRIPT.format(python=shlex.quote(str(python)), target=entry.value), encoding="utf-8")
            script.chmod(0o755)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A cancel needs no traceback.
    sys.exit(build(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
