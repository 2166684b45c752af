"""The gateway's configuration file."""

import re
import string
import tomllib
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    IPvAnyInterface,
    PrivateAttr,
    SecretStr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from bedkeeper.contract.addresses import is_loopback
from bedkeeper.contract.images import IMAGE_FOLDER, IMAGE_VARIABLE
from bedkeeper.contract.platforms import PLATFORMS
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.durations import PositiveDuration
from bedkeeper_gateway.tasks.isolation import Method

if TYPE_CHECKING:
    from bedkeeper_gateway.devices.login import DeviceLogin

PYTEST = (
    *("{python}", "-m", "pytest", "-v", "-p", "no:cacheprovider", "-p", "bedkeeper_gateway.case_logs"),
    *("--rootdir=.", "{args}", "--junitxml={report}"),
)


def _relative_to_config_file(path: Path, info: ValidationInfo) -> Path:
    file: Path = (info.context or {})["path"]
    return file.parent / path.expanduser()


def _one_line(secret: SecretStr) -> SecretStr:
    # Logs are cut between lines, which must never cut a password out of reach of the mask.
    if len(secret.get_secret_value().splitlines()) != 1:
        raise ValueError("a password is one line, and not empty")
    return secret


def _public_key(line: str) -> str:
    import asyncssh

    # As ssh-keyscan prints it, with the host in front, or as in a .pub file.
    found = re.search(r"\S+\s+AAAA\S+", line)
    return asyncssh.import_public_key(found[0] if found else line).export_public_key().decode().strip()


def _private_key_in(path: Path, passphrase: str | None) -> str:
    import asyncssh

    if "PRIVATE KEY-----" in str(path):  # The messages below would show it.
        raise ValueError("private_key is the name of a file, and not the key itself")
    try:
        text = path.read_text(encoding="utf-8-sig").strip() + "\n"
        asyncssh.import_private_key(text, passphrase)
    except OSError as error:
        raise ValueError(f"cannot read the private key {path}: {error.strerror}") from error
    except ValueError as error:
        which = "this" if passphrase else "no"
        raise ValueError(
            f"{path} is not a private key in OpenSSH or PEM form with {which} passphrase ({error})"
        ) from error
    return text


def _not_every_line(pattern: re.Pattern[str]) -> re.Pattern[str]:
    if pattern.search("") and pattern.search("ok"):
        raise ValueError("it matches every line, so every command would fail")
    return pattern


def _known_platform(name: str) -> str:
    if name and name not in PLATFORMS:
        raise ValueError(f"the platforms are {', '.join(PLATFORMS)}")
    return name


def _index_url(url: SecretStr) -> SecretStr:
    if not re.fullmatch(
        r"https?://([^/?#\s]*@)?(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[^@\s]*)?", url.get_secret_value()
    ):
        raise ValueError("give an http or https URL, with any / ? # or space in its password percent-encoded")
    return url


def _revealed(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


FilePath = Annotated[Path, AfterValidator(_relative_to_config_file)]
Password = Annotated[SecretStr, AfterValidator(_one_line)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, validate_default=True)


class Login(_Section):
    host: str
    port: int = Field(default=22, ge=1, le=65535)
    username: str
    password: Password | None = None
    private_key: FilePath | None = None
    passphrase: Password | None = None
    enable_password: Password | None = None
    old_algorithms: bool = False
    host_key: Annotated[str, AfterValidator(_public_key)]

    @cached_property
    def key_text(self) -> SecretStr:
        """Read once, so that the key that is used is the one that is masked."""
        return SecretStr(_private_key_in(self.private_key, _revealed(self.passphrase)) if self.private_key else "")

    @property
    def secrets(self) -> list[str]:
        """What no answer may hold."""
        from bedkeeper_gateway.devices.login import secrets_in

        return secrets_in(self.plain())

    def plain(self) -> "DeviceLogin":
        return {
            "host": self.host,
            "port": self.port,
            "username": self.username,
            "host_key": self.host_key,
            "password": _revealed(self.password),
            "private_key": _revealed(self.key_text),
            "passphrase": _revealed(self.passphrase),
            "enable_password": _revealed(self.enable_password),
            "old_algorithms": self.old_algorithms,
        }

    @model_validator(mode="after")
    def _has_a_secret(self) -> Self:
        if not (self.key_text or self.password):
            raise ValueError("give a password or a private_key")
        return self


class Device(_Section):
    name: str = Field(min_length=1)
    type: str
    ipv4: tuple[IPvAnyInterface, ...] = ()
    ipv6: tuple[IPvAnyInterface, ...] = ()
    ssh: Login | None = None
    platform: Annotated[str, AfterValidator(_known_platform)] = ""
    build_command: str = "show version"
    # Empty if the addresses above are all that is known.
    address_command: str = ""
    init: tuple[str, ...] = ()
    # A line of output that matches it means that the command failed. None stands for the usual ones.
    error_pattern: Annotated[re.Pattern[str], AfterValidator(_not_every_line)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_the_platforms_build_command(cls, given: object) -> object:
        if isinstance(given, dict) and (platform := PLATFORMS.get(str(given.get("platform")))):
            return {"build_command": platform.build_command} | given
        return given


class Service(_Section):
    host: str
    ip: str
    proto: str
    port: int


class Runner(_Section):
    command: tuple[str, ...] = Field(default=PYTEST, min_length=1)
    # If set, the payload is one file of this name, and no archive.
    file: str = Field(default="", pattern=r"^(\w[\w.-]*)?$")
    time_limit: PositiveDuration = timedelta(hours=1)
    longest_time_limit: PositiveDuration = timedelta(hours=24)
    time_to_stop: PositiveDuration = timedelta(seconds=20)
    user: str = ""
    env: dict[str, str] = {}
    share_logins: bool = True
    share_keys: bool = False


class Isolation(_Section):
    method: Method = "auto"
    readable: tuple[FilePath, ...] = ()
    writable: tuple[FilePath, ...] = ()
    hidden: tuple[FilePath, ...] = ()


class Packages(_Section):
    install: bool = True
    index: Annotated[SecretStr, AfterValidator(_index_url)] | None = None
    wheels: tuple[FilePath, ...] = ()


class Probes(_Section):
    allowed: tuple[str, ...] = ("show", "get")
    timeout: PositiveDuration = timedelta(seconds=20)


class Change(_Section):
    devices: tuple[str, ...] = Field(min_length=1)
    commands: tuple[str, ...] = Field(min_length=1)
    parameters: dict[str, re.Pattern[str]] = {}
    time_limit: PositiveDuration = timedelta(hours=1)
    # If set, the last command reboots the device, which then has this long to come back.
    reboot_wait: PositiveDuration | None = None
    image_folder: str = Field(default="", pattern=f"^({IMAGE_FOLDER.pattern})?$")

    @property
    def takes_image(self) -> bool:
        is_named = any(IMAGE_VARIABLE in string.Template(each).get_identifiers() for each in self.commands)
        return is_named and IMAGE_VARIABLE not in self.parameters

    @model_validator(mode="after")
    def _parameters_are_declared(self) -> Self:
        for template in map(string.Template, self.commands):
            if not template.is_valid() or not set(template.get_identifiers()) <= {*self.parameters, IMAGE_VARIABLE}:
                raise ValueError(f"{template.template!r} has a $name that is not under parameters")
        return self


class Config(_Section):
    bed: str
    listen: str = Field(default="127.0.0.1:7450", pattern=r"^.+:\d{1,5}$")
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    insecure: bool = False
    state: FilePath = Path("state")
    keys: FilePath = Path("keys.toml")
    lease_ttl: PositiveDuration = timedelta(minutes=5)
    forbidden: tuple[re.Pattern[str], ...] = ()
    runner: Runner = Runner()
    isolation: Isolation = Isolation()
    packages: Packages = Packages()
    probes: Probes = Probes()
    devices: tuple[Device, ...] = ()
    services: tuple[Service, ...] = ()
    changes: dict[str, Change] = {}
    _path: Path = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._path = context["path"]

    @property
    def path(self) -> Path:
        return self._path

    @property
    def device_keys(self) -> list[Path]:
        return [login.private_key for login in self.logins.values() if login.private_key]

    @property
    def logins(self) -> dict[str, Login]:
        """By device name, in the order of `device_index`."""
        return {device.name: device.ssh for device in self.devices if device.ssh}

    def device(self, name: str) -> Device:
        return next(device for device in self.devices if device.name == name)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("give both tls_cert and tls_key, or neither")
        if not (is_loopback(self.listen) or self.tls_cert or self.insecure):
            raise ValueError(f"{self.listen} is not loopback, so it needs tls_cert and tls_key, or insecure = true")
        if len({device.name.casefold() for device in self.devices}) < len(self.devices):
            raise ValueError("two devices have the same name")
        for name, change in self.changes.items():
            if unknown := set(change.devices) - self.logins.keys():
                raise ValueError(f"the change {name} names {min(unknown)}, which is not a device with an ssh section")
        return self


def read_toml(path: Path) -> dict[str, object]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgument(f"{path} is not valid TOML: {error}.") from error


def read_config(path: Path) -> Config:
    try:
        return Config.model_validate(read_toml(path), context={"path": path.absolute()})
    except ValidationError as error:
        raise InvalidArgument(f"{path} has problems. {problems_in(error)}.") from error


def problems_in(error: ValidationError) -> str:
    """Without the values, which may be secrets."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")]))
        for each in error.errors()
    )
