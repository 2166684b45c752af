"""Turns a submit or a change into a task: what is checked first, and what is put in its folder."""

import base64
import hashlib
import io
import json
import os
import re
import shutil
import string
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, Protocol

from bedkeeper.contract.bundles import change_payload
from bedkeeper.contract.context_format import SCHEMA
from bedkeeper.contract.images import IMAGE_VARIABLE
from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.config import Config
from bedkeeper_gateway.devices.access import DeviceAccess
from bedkeeper_gateway.devices.images import TEMPORARY_FOLDER, path_on_device
from bedkeeper_gateway.devices.probes import PLAIN_WORDS
from bedkeeper_gateway.packages.sources import BadSettings, files_with_credentials, sources_of
from bedkeeper_gateway.server.arguments import ApplyChange, Submit
from bedkeeper_gateway.server.refusals import Refusal, Stage
from bedkeeper_gateway.state_directory import StateDirectory, TaskFiles
from bedkeeper_gateway.tasks import bundles
from bedkeeper_gateway.tasks.isolation import IsolationRules
from bedkeeper_gateway.tasks.spec_and_status import ChangePlan, PackagesSpec, TaskSpec

_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ")


class Submission(Protocol):
    digest: str
    # What else a repeat must match.
    options: object

    def admit(self) -> None: ...
    def precheck(self) -> None: ...
    def stage(self, files: TaskFiles) -> TaskSpec: ...


class BundleSubmission:
    def __init__(self, subject: str, asked: Submit, config: Config, access: DeviceAccess, uploads: Path) -> None:
        self._subject = subject
        self._access = access
        self._asked = asked
        self._config = config
        encoded = asked.bundle_b64 or asked.xlsx_b64 or ""
        try:
            # base64(1) wraps its lines.
            self._payload: bytes | None = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            self._payload = None
        self.digest = _digest(encoded.encode(errors="replace") if self._payload is None else self._payload)
        self._upload = uploads / str(asked.bundle_sha256) if asked.uploaded else None
        self.digest = self._upload.name if self._upload else self.digest
        self.options: object = [self._payload is None, asked.module, asked.context, asked.args, asked.time_limit_s]

    def admit(self) -> None:
        if self._upload and not self._upload.exists():
            raise Refusal(Stage.ADMISSION, "No payload with this digest has been uploaded.")
        if not (self._payload or self._upload):
            raise Refusal(Stage.ADMISSION, "The payload is empty, or is not base64.")

    def precheck(self) -> None:
        self._access.require_served()
        config, longest = self._config, self._config.runner.longest_time_limit.total_seconds()
        if (self._asked.time_limit_s or 0) > longest:
            raise Refusal(Stage.PRECHECK, f"time_limit_s is at most {longest:.0f} on this bed.")
        said = [" ".join(self._asked.args), json.dumps((self._asked.context or {}).get("parameters"))]
        bundles.require_allowed("An argument or a parameter", said, config.forbidden)
        with self._open_payload() as payload:
            bundles.precheck(payload, config.forbidden, is_archive=not config.runner.file)

    @contextmanager
    def _open_payload(self) -> Iterator[BinaryIO]:
        """An upload is checked here too, so that what is staged is what was scanned."""
        if self._upload is None:
            yield io.BytesIO(self._payload or b"")
            return
        try:
            file = self._upload.open("rb")
        except FileNotFoundError as error:
            raise Refusal(Stage.PRECHECK, "Another upload has replaced this payload.") from error
        with file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.digest:
                raise Refusal(Stage.PRECHECK, "The uploaded payload does not have the digest that names it.")
            file.seek(0)
            yield file

    def stage(self, files: TaskFiles) -> TaskSpec:
        runner = self._config.runner
        staged = files.bundle / runner.file if runner.file else files.work / "payload"
        if self._upload:
            shutil.move(self._upload, staged)
        else:
            staged.write_bytes(self._payload or b"")
        with staged.open("rb") as on_disk:
            found = hashlib.file_digest(on_disk, "sha256").hexdigest()
            if {found, (self._asked.bundle_sha256 or self.digest).lower()} != {self.digest}:
                raise Refusal(Stage.STAGING, f"The staged payload has the digest {found}, which is not the one meant.")
            if not runner.file:
                bundles.unpack(on_disk, files.bundle)
        if not runner.file:
            # Ends pytest's search for settings and conftest files before it leaves the task's folder.
            (files.work / "pytest.ini").touch()
        files.context.write_text(json.dumps(self._asked.context or _default_context(self._config), indent=2))
        self._access.give_logins(files, self._subject, self._asked.context or {})
        known = {"python": sys.executable, "report": files.report, "payload": staged, "module": self._asked.module}
        known["out"] = files.report.parent
        return TaskSpec(
            _expand_placeholders(runner.command, known, self._asked.args),
            environment(files, self._config.bed) | runner.env,
            self._asked.time_limit_s or runner.time_limit.total_seconds(),
            runner.time_to_stop.total_seconds(),
            runner.user,
            isolation=isolation_rules(self._config),
            packages=self._stage_packages(files),
        )

    def _stage_packages(self, files: TaskFiles) -> PackagesSpec | None:
        config, said = self._config, self._config.packages
        if not (said.install and files.requirements.is_file()) or config.runner.file or _has_own_python(config):
            return None
        try:
            sources = sources_of(said.index.get_secret_value() if said.index else "", list(said.wheels), os.environ)
        except BadSettings as error:
            raise Refusal(Stage.STAGING, str(error)) from error
        write_durably(files.package_sources, json.dumps(asdict(sources)))
        # A hub's subject is "ROLE:USER/JOB", or "ROLE:bed/BED" for all users alike.
        user = "" if self._subject.partition(":")[2].startswith("bed/") else self._subject.partition("/")[0]
        return PackagesSpec(cache=str(StateDirectory(config.state).packages), user=user, env=config.runner.env)


@dataclass
class ChangeSubmission:
    asked: ApplyChange
    config: Config
    access: DeviceAccess
    uploads: Path

    def __post_init__(self) -> None:
        self.digest = _digest(change_payload(self.asked.change, self.asked.parameters, self.asked.image_sha256 or ""))
        self.options: object = "change"

    def admit(self) -> None:
        if self.asked.image_sha256 and not (self.uploads / self.asked.image_sha256).exists():
            raise Refusal(Stage.ADMISSION, "No image with this digest has been uploaded.")

    def precheck(self) -> None:
        self.access.require_served()
        change, given = self.config.changes.get(self.asked.change), self.asked.parameters
        if change is None:
            known = ", ".join(self.config.changes) or "none"
            raise Refusal(Stage.PRECHECK, f"This gateway has no such change. It has: {known}.")
        if self.asked.devices is not None and (others := set(change.devices) - set(self.asked.devices)):
            raise Refusal(Stage.PRECHECK, f"This change now goes to {min(others)} too, which was not asked for.")
        if change.takes_image and not self.asked.image_sha256:
            raise Refusal(Stage.PRECHECK, "This change installs an image. Give one with --image.")
        if self.asked.image_sha256 and not change.takes_image:
            raise Refusal(Stage.PRECHECK, "This change takes no image, since none of its commands has $image.")
        # An upgrade always names its build, which the installer of an image may have no use for.
        unused = {"build"} - change.parameters.keys() if change.takes_image else set()
        if given.keys() - unused != change.parameters.keys():
            raise Refusal(
                Stage.PRECHECK, f"This change takes these parameters: {', '.join(change.parameters) or 'none'}."
            )
        for name, pattern in change.parameters.items():
            # However loose the lab's pattern is, a value cannot begin a second command.
            if not (pattern.fullmatch(given[name]) and PLAIN_WORDS.fullmatch(given[name])):
                raise Refusal(Stage.PRECHECK, f"The parameter {name} must be plain words that match {pattern.pattern}")
        # An image's name is only text. A lab that forbids its jobs to reboot may still approve a change that does.
        said = self._commands(IMAGE_VARIABLE)
        said = [*said[:-1], *given.values()] if change.reboot_wait else said
        bundles.require_allowed("The change", said, self.config.forbidden)

    def stage(self, files: TaskFiles) -> TaskSpec:
        change = self.config.changes[self.asked.change]
        files.logins.write_text(json.dumps({name: self.access.login(name) for name in change.devices}))
        if digest := self.asked.image_sha256 or "":
            shutil.move(self.uploads / digest, files.image)
        wait = change.reboot_wait or timedelta()
        path = self._image_path()
        plan = ChangePlan(self._commands(path), wait.total_seconds(), digest, path, not change.image_folder)
        write_durably(files.change_plan, json.dumps(asdict(plan)))
        command = [sys.executable, "-P", "-m", "bedkeeper_gateway.changing", str(files.private), str(files.work)]
        time_limit = change.time_limit + wait * len(change.devices)
        return TaskSpec(command, environment(files, self.config.bed), time_limit.total_seconds(), 0, is_change=True)

    def _image_path(self) -> str:
        asked, folder = self.asked, self.config.changes[self.asked.change].image_folder or TEMPORARY_FOLDER
        return path_on_device(folder, asked.image_sha256, asked.image_name) if asked.image_sha256 else ""

    def _commands(self, image_path: str) -> list[str]:
        templates = self.config.changes[self.asked.change].commands
        values = {IMAGE_VARIABLE: image_path} | self.asked.parameters
        return [string.Template(each).substitute(values) for each in templates]


def _has_own_python(config: Config) -> bool:
    """Whether the runner's program is in another virtual environment, where it would not see what is installed."""
    program = shutil.which(config.runner.command[0], path=config.runner.env.get("PATH"))
    prefix = Path(program or sys.executable).parent.parent
    return (prefix / "pyvenv.cfg").exists() and not prefix.samefile(sys.prefix)


def _expand_placeholders(command: tuple[str, ...], known: dict[str, object], args: tuple[str, ...]) -> list[str]:
    def fill(word: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda found: str(known.get(found[1], found[0])), word)

    return [each for word in command for each in (args if word == "{args}" else [fill(word)])]


def isolation_rules(config: Config) -> IsolationRules:
    said = config.isolation
    secrets = (config.path, config.keys, config.tls_key, config.state, *config.device_keys, *said.hidden)
    return IsolationRules(
        method=said.method,
        bwrap=shutil.which("bwrap"),
        command=list(config.runner.command),
        readable=[os.path.normpath(each) for each in said.readable],
        writable=[os.path.normpath(each) for each in said.writable],
        secrets=[str(each) for each in (*secrets, *files_with_credentials(os.environ)) if each],
        # An editor leaves its copies of the configuration there.
        config_folders=[str(config.path.parent), str(config.path.resolve().parent)],
        config_file=str(config.path),
    )


def environment(files: TaskFiles, bed: str) -> dict[str, str]:
    """Nothing else of the gateway's is passed on."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "HOME": str(files.work),
        "PYTHONUNBUFFERED": "1",
        "BEDKEEPER_BED": bed,
        "BEDKEEPER_CONTEXT": str(files.context),
        "BEDKEEPER_LOGINS": str(files.logins),
        "BEDKEEPER_OUT": str(files.report.parent),
    }


def _default_context(config: Config) -> dict[str, object]:
    """For a submit that brings none."""
    devices = [
        {"name": each.name, "type": each.type, "addresses": [str(address) for address in each.ipv4 + each.ipv6]}
        for each in config.devices
    ]
    rest: dict[str, object] = {
        "addresses": [],
        "facts": {"bed": config.bed, "devices": devices},
        "build": None,
        "parameters": {},
    }
    return {"schema": SCHEMA, "bed": config.bed, "lease_id": "", "run_id": "", "devices": devices, **rest}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
