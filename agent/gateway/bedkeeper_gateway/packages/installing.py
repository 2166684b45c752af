"""The runner's first step for a bundle with a requirements.txt: finds its environment, or has it built."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from bedkeeper_gateway.packages.cache import CacheEntry, remove_old_environments
from bedkeeper_gateway.packages.cache_key import cache_key
from bedkeeper_gateway.packages.sources import Sources, is_remote, without_credentials
from bedkeeper_gateway.server.excerpts import excerpt
from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_gateway.tasks.spec_and_status import PackagesSpec, RunState, Status, TaskSpec

_POLL_INTERVAL_S = 0.05
_ENVIRONMENT = "env"
_OUTPUT_TAIL = 16 * 1024
_LONGEST_CAUSE = 1000


class NotInstalled(Exception):
    """Its text is the cause, which is empty if the job was stopped."""

    def __init__(self, status: Status, cause: str = "") -> None:
        super().__init__(cause)
        self.status = status


class Installer:
    def __init__(
        self,
        spec: TaskSpec,
        packages: PackagesSpec,
        files: TaskFiles,
        run_isolated: Callable[[TaskSpec, TaskFiles], Status],
        why_to_stop: Callable[[], RunState | None],
    ) -> None:
        self._spec = spec
        self._packages = packages
        self._files = files
        self._run_isolated = run_isolated
        self._why_to_stop = why_to_stop
        self._sources = Sources(**json.loads(files.package_sources.read_bytes()))
        files.package_sources.unlink()

    def spec_with_packages(self) -> TaskSpec:
        try:
            built = self._find_or_build()
        except OSError as error:
            raise NotInstalled(Status(RunState.DONE, 1), f"The lab host cannot keep them: {error}") from error
        if not (environment := built / _ENVIRONMENT).exists():
            return self._spec
        spec, python = self._spec, str(environment / "bin/python")
        program, *arguments = (python if word == sys.executable else word for word in spec.command)
        if Path(program).parent == Path(sys.executable).parent and (environment / "bin" / Path(program).name).exists():
            program = str(environment / "bin" / Path(program).name)
        path = f"{environment}/bin:{spec.env.get('PATH', os.defpath)}"
        env = spec.env | {"VIRTUAL_ENV": str(environment), "PATH": path}
        return replace(_also_reading(spec, [built]), command=[program, *arguments], env=env)

    def _find_or_build(self) -> Path:
        user, sources = self._packages["user"], self._sources
        settings = [
            list(map(without_credentials, sources.places)),
            sources.has_index,
            self._packages["env"],
            self._spec.user,
        ]
        key = cache_key(user, self._files.requirements, sources.folders, settings) if user else None
        entry = CacheEntry(Path(self._packages["cache"], key or self._files.work.name))
        if entry.folder.exists() and entry.is_stale():
            entry.remove()
        while not (built := entry.try_to_use()):
            if entry.try_to_own():
                try:
                    remove_old_environments(entry.folder.parent)
                    # A name of its own, so that what outlived an earlier try cannot write here.
                    self._build(built := entry.folder / os.urandom(4).hex())
                    entry.publish(built)
                except (NotInstalled, OSError):
                    entry.remove()
                    raise
            elif state := self._why_to_stop():
                raise NotInstalled(Status(state))
            else:
                time.sleep(_POLL_INTERVAL_S)
        return built

    def _build(self, folder: Path) -> None:
        """In a folder without the devices' logins, and on a copy of the bundle, since builds litter."""
        print("Installing the packages of requirements.txt.", flush=True)
        place = TaskFiles(self._files.private, folder)
        folder.mkdir(0o700)
        place.temporary.mkdir()
        shutil.copytree(self._files.bundle, place.bundle)
        with ExitStack() as relays:
            relayed = {each: self._relay(each, relays) for each in self._sources.places if _has_login(each)}
            status = self._run_isolated(self._build_spec(place, self._sources.with_places(relayed)), place)
        if status.state in (RunState.CANCELLED, RunState.TIMED_OUT):
            raise NotInstalled(status)
        if status != Status(RunState.DONE, 0):
            raise NotInstalled(Status(RunState.DONE, status.rc), self._cause(relayed))
        for scratch in (place.bundle, place.temporary):
            shutil.rmtree(scratch, ignore_errors=True)
        _make_read_only(folder)

    def _relay(self, url: str, relays: ExitStack) -> str:
        from bedkeeper_gateway.packages.index_relay import relay_to

        return relays.enter_context(relay_to(url, self._sources))

    def _build_spec(self, place: TaskFiles, sources: Sources) -> TaskSpec:
        command = [sys.executable, "-P", "-m", "bedkeeper_gateway.packages.building", str(place.work / _ENVIRONMENT)]
        command += [place.requirements.name, *([] if sources.has_index else ["--no-index"])]
        # Not in the command line, which every user of the host can read.
        settings = {
            "UV_DEFAULT_INDEX": sources.index,
            "UV_INDEX": " ".join(sources.extra_indexes),
            "UV_INDEX_STRATEGY": sources.index_strategy,
            "UV_FIND_LINKS": ",".join(sources.find_links),
            "UV_INSECURE_HOST": " ".join(sources.trusted_hosts),
            "NO_PROXY": ",".join(filter(None, ["127.0.0.1", sources.network.get("NO_PROXY")])),
        }
        network = {name: without_credentials(value) for name, value in sources.network.items()}
        env = {name: value for name, value in self._spec.env.items() if not name.startswith("BEDKEEPER_")}
        env |= network | {name: value for name, value in settings.items() if value} | {"HOME": str(place.temporary)}
        certificates = [Path(value) for name, value in network.items() if name.startswith("SSL_")]
        return replace(_also_reading(self._spec, [*sources.folders_to_show(), *certificates]), command=command, env=env)

    def _cause(self, relayed: dict[str, str]) -> str:
        with self._files.output.open("rb") as output:
            said = excerpt(output, head=0, tail=_OUTPUT_TAIL)
        for url, relay in relayed.items():
            real = urlsplit(without_credentials(url))
            said = re.sub(rf"http://(\S*@)?127\.0\.0\.1:{urlsplit(relay).port}", f"{real.scheme}://{real.netloc}", said)
        first_error = re.search(r"(?m)^\s*(error:|\u00d7)", said)
        cause = said[first_error.end() :] if first_error else said.strip().rpartition("\n")[2]
        return " ".join(re.sub(r"[\u2500-\u25ff]", "", cause).split())[:_LONGEST_CAUSE]


def _has_login(place: str) -> bool:
    return is_remote(place) and place != without_credentials(place)


def _also_reading(spec: TaskSpec, paths: list[Path]) -> TaskSpec:
    if spec.isolation is None:
        return spec
    rules = spec.isolation.copy()
    rules["readable"] = [*rules["readable"], *map(str, paths)]
    return replace(spec, isolation=rules)


def _make_read_only(folder: Path) -> None:
    """For jobs with no isolation. `runner.user` stops owning it, and reads it through its group."""
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (".", *folders, *files)):
            os.chown(path, os.getuid(), -1, follow_symlinks=False)
            if not path.is_symlink():
                path.chmod(0o550 if path.stat().st_mode & 0o100 else 0o440)
