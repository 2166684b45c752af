"""Where this host gets packages: from its [packages] settings, or else from its uv and pip configuration."""

import configparser
import netrc
import os
import re
import sys
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

_NETWORK_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR")
_CREDENTIALS = re.compile(rb"://[^/\s]+@")
_MIRROR_FOLDERS = ("files", "packages")
_TRUE = ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Sources:
    """Its URLs may hold credentials."""

    # Empty for uv's default.
    index: str = ""
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    has_index: bool = True
    # In uv's words. pip takes the best version from any index, and uv by default asks only the first with the name.
    index_strategy: str = ""
    # Proxies and certificates, as environment variables.
    network: dict[str, str] = field(default_factory=dict)

    @property
    def places(self) -> list[str]:
        return [each for each in (self.index, *self.extra_indexes, *self.find_links) if each]

    @property
    def folders(self) -> list[Path]:
        local = [each for each in self.places if not is_remote(each)]
        return [Path(unquote(urlsplit(each).path) if each.startswith("file:") else each) for each in local]

    def folders_to_show(self) -> set[Path]:
        """With those that their wheels are links into, and those that a local index's pages point to."""
        linked = {wheel.resolve().parent for each in self.folders for wheel in each.glob("*") if wheel.is_symlink()}
        mirrors = {each.with_name(name) for each in self.folders if each.name == "simple" for name in _MIRROR_FOLDERS}
        return {*self.folders, *linked, *mirrors}

    def with_places(self, changed: Mapping[str, str]) -> "Sources":
        return replace(
            self,
            index=changed.get(self.index, self.index),
            extra_indexes=[changed.get(each, each) for each in self.extra_indexes],
            find_links=[changed.get(each, each) for each in self.find_links],
        )


class BadSettings(Exception):
    pass


def is_remote(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


def sources_of(index: str, wheels: list[Path], environ: Mapping[str, str]) -> Sources:
    """An index or wheel folder that is given is used alone. Otherwise uv's settings come before pip's."""
    uv, pip = _uv_settings(environ), _pip_settings(environ)
    if index or wheels:
        sources = Sources(index, find_links=list(map(str, wheels)), has_index=bool(index))
    else:
        said = uv if uv.keys() & {"index-url", "extra-index-url", "find-links", "no-index"} else pip
        has_index = said.get("no-index", [""])[0].lower() not in _TRUE
        sources = Sources(
            said.get("index-url", [""])[0] if has_index else "",
            said.get("extra-index-url", []) if has_index else [],
            [re.sub("^~(?=/)", lambda _: str(_home(environ)), each) for each in said.get("find-links", [])],
            has_index=has_index,
            index_strategy="unsafe-best-match" if said is pip else environ.get("UV_INDEX_STRATEGY", ""),
        )
    network = {"SSL_CERT_FILE": pip["cert"][0]} if "cert" in pip else {}
    network |= {name: each for each in pip.get("proxy", []) for name in ("HTTP_PROXY", "HTTPS_PROXY")}
    network |= {name: value for name in _NETWORK_VARIABLES if (value := environ.get(name.lower(), environ.get(name)))}
    sources = replace(sources, trusted_hosts=uv.get("trusted-host", []) + pip.get("trusted-host", []), network=network)
    return sources.with_places({each: _with_netrc(each, environ) for each in sources.places if is_remote(each)})


def files_with_credentials(environ: Mapping[str, str]) -> Iterator[Path]:
    """Such as an /etc/pip.conf that everyone may read, which a job would see."""
    yield _netrc_file(environ)
    for file in (*_pip_files(environ), *_uv_files(environ)):
        with suppress(OSError):
            if _CREDENTIALS.search(file.read_bytes()):
                yield file


def _pip_files(environ: Mapping[str, str]) -> list[Path]:
    """In pip's order, where a later file wins."""
    if (named := environ.get("PIP_CONFIG_FILE")) == os.devnull:
        return []
    system = [*(Path(each, "pip/pip.conf") for each in _system_folders(environ)), Path("/etc/pip.conf")]
    user = [_home(environ) / ".pip/pip.conf", _user_folder(environ) / "pip/pip.conf"]
    is_named = bool(named and os.access(named, os.F_OK))
    return [*system, *([] if is_named else user), Path(sys.prefix, "pip.conf"), *([Path(named)] if named else [])]


def _uv_files(environ: Mapping[str, str]) -> list[Path]:
    if named := environ.get("UV_CONFIG_FILE"):
        return [Path(named)]
    system = [Path(each, "uv/uv.toml") for each in (*_system_folders(environ), "/etc")]
    return [*[each for each in system if os.access(each, os.F_OK)][:1], _user_folder(environ) / "uv/uv.toml"]


def _pip_settings(environ: Mapping[str, str]) -> dict[str, list[str]]:
    parser = configparser.RawConfigParser()
    for file in _pip_files(environ):
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError) as error:  # Its message would quote the line.
            raise BadSettings(f"The lab host's {file} is not a pip configuration file.") from error
    said = [each for section in ("global", "install") if section in parser for each in parser.items(section)]
    said += [(name.removeprefix("PIP_"), value) for name, value in environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value.split() for name, value in said if value.strip()}


def _uv_settings(environ: Mapping[str, str]) -> dict[str, list[str]]:
    """Under pip's names."""
    said: dict[str, list[str]] = {}
    for file in filter(os.path.isfile, _uv_files(environ)):
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
            said |= _in_uv_table(table | table.get("pip", {}), file.parent, environ)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise BadSettings(f"The lab host's {file} cannot be read as a uv configuration file.") from error

    def urls(*names: str) -> list[str]:
        named = [re.fullmatch(r"(?:([\w.-]+)=)?(.*)", each) for name in names for each in environ.get(name, "").split()]
        return [_with_uv_login(each[2], each[1] or "", environ) for each in named if each]

    variables = {
        "index-url": urls("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
        "extra-index-url": urls("UV_INDEX", "UV_EXTRA_INDEX_URL"),
        "find-links": list(filter(None, environ.get("UV_FIND_LINKS", "").split(","))),
        "trusted-host": environ.get("UV_INSECURE_HOST", "").split(),
    }
    return said | {name: values for name, values in variables.items() if values}


def _in_uv_table(table: dict[str, Any], folder: Path, environ: Mapping[str, str]) -> dict[str, list[str]]:
    said = {
        "index-url": [table["index-url"]] if "index-url" in table else [],
        "extra-index-url": list(table.get("extra-index-url", [])),
        "find-links": list(table.get("find-links", [])),
    }
    for index in table.get("index", []):
        if not index.get("explicit"):
            kind = "index-url" if index.get("default") else "extra-index-url"
            url = _with_uv_login(index["url"], index.get("name", ""), environ)
            said["find-links" if index.get("format") == "flat" else kind].append(url)
    said = {name: [each if "://" in each else str(folder / each) for each in places] for name, places in said.items()}
    said["trusted-host"] = list(table.get("allow-insecure-host", []))
    said["no-index"] = ["true"] if table.get("no-index") or table.get("offline") else []
    return {name: values for name, values in said.items() if values}


def _with_uv_login(url: str, index_name: str, environ: Mapping[str, str]) -> str:
    prefix = f"UV_INDEX_{re.sub('[^A-Z0-9]', '_', index_name.upper())}"
    return _with_login(url, environ.get(f"{prefix}_USERNAME", ""), environ.get(f"{prefix}_PASSWORD", ""))


def _with_netrc(url: str, environ: Mapping[str, str]) -> str:
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        login = netrc.netrc(_netrc_file(environ)).authenticators(urlsplit(url).hostname or "")
        if login and not urlsplit(url).password:
            return _with_login(url, login[0], login[2])
    return url


def _with_login(url: str, user: str, password: str) -> str:
    if not (user or password):
        return url
    return without_credentials(url).replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)


def _netrc_file(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("NETRC") or _home(environ) / ".netrc")


def _home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or os.path.expanduser("~"))  # noqa: PTH111 (Path.home() raises for a user with no home)


def _user_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or _home(environ) / ".config")


def _system_folders(environ: Mapping[str, str]) -> list[str]:
    return (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
