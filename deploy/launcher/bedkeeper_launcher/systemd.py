"""Prints the systemd units of the hub and of an agent."""

import getpass
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bedkeeper_common.launch_error import LaunchError
from bedkeeper_launcher.plan import Plan, folders_set_elsewhere

_UNIT = """\
[Unit]
Description=Bedkeeper {name}
Wants=network-online.target
After=network-online.target time-sync.target
RequiresMountsFor={state}

[Service]
ExecStart={command}
User={user}
Restart=always
RestartSec=2
{settings}
[Install]
WantedBy=multi-user.target
"""
_SETTINGS_FILE = "/etc/bedkeeper/hub.env"
_HUB_SETTINGS = """\
# For BEDKEEPER_* and OTEL_* settings.
EnvironmentFile={file}
# Only the launcher gets SIGTERM. It warns the holders of leases, and stops PostgreSQL last.
KillMode=mixed
TimeoutStopSec=120
# The launcher restarts a service that runs out of memory.
OOMPolicy=continue
LimitNOFILE=65536
"""


def print_hub_unit(context: Any, state: Path, user: str | None) -> None:
    """`context` is the command's. Its extra arguments are checked as `up` would check them."""
    up = context.parent.command.get_command(context.parent, "up")
    if any(word.partition("=")[0] == "--database-url" for word in context.args):
        raise LaunchError(
            f"Every user can read a unit. Leave out --database-url, and set BEDKEEPER_DATABASE_URL in {_SETTINGS_FILE}."
        )
    given = up.make_context("up", list(context.args), parent=context.parent).params
    files = {name: Path(given[name]).absolute() for name in ("tls_cert", "tls_key", "ca") if given[name]}
    Plan(
        state,
        listen=given["listen"].strip("[]"),
        advertise=(given["advertise"] or given["listen"]).strip("[]"),
        tls_cert=files.get("tls_cert"),
        tls_key=files.get("tls_key"),
        ca=files.get("ca"),
        insecure=given["insecure"],
    ).check()
    words = ["up"]
    for option in up.params:
        value = files.get(option.name, given[option.name])
        if option.name != "database_url" and value != option.default:
            flag = (option.secondary_opts if value is False else option.opts)[0]
            words += [flag] if isinstance(value, bool) else [flag, str(value)]
    # Started without these, the hub would make an empty lab, or miss its files.
    needs_file = given["database_url"] or folders_set_elsewhere() or os.getenv("BEDKEEPER_POSTGRES_BIN")
    print_unit("hub", words, state, user, _HUB_SETTINGS.format(file=("" if needs_file else "-") + _SETTINGS_FILE))
    if needs_file:
        print(f"Put this shell's BEDKEEPER_* settings in {_SETTINGS_FILE}. The unit needs that file.", file=sys.stderr)


def print_unit(name: str, arguments: Sequence[str], state: Path, user: str | None, settings: str) -> None:
    with suppress(OSError, KeyError):
        user = user or state.owner()
    user, folder = user or getpass.getuser(), str(state.absolute())
    if not re.fullmatch(r"\w[\w.@-]*", user):
        raise LaunchError(f"{user!r} is not a user's name.")
    # systemd expands variables in the arguments, and not in the program's path.
    words = [argument.replace("$", "$$") for argument in (*arguments, "--state", folder)]
    command = " ".join(map(_quoted, [str(Path(sys.executable).with_name("bedkeeperd")), *words]))
    print(_UNIT.format(name=name, state=_quoted(folder), command=command, user=user, settings=settings), end="")


def _quoted(word: str) -> str:
    """As systemd.syntax(7) and systemd.service(5) ask."""
    if not word.isprintable():
        raise LaunchError(f"{word!r} holds a character that a unit file cannot. Choose another path.")
    if re.fullmatch(r"[\w./:@+-]+", word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
