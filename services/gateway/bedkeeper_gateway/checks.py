"""Whether this host is fit to serve: for `check` and for `env_prepare`."""

import asyncio
import os
import pwd
import ssl
import subprocess
import time
from importlib import import_module
from pathlib import Path

from bedkeeper.errors import InvalidArgument
from bedkeeper_gateway.access import RUN, read_keys
from bedkeeper_gateway.config import Config
from bedkeeper_gateway.database import Database
from bedkeeper_gateway.devices import logged_in, plain_login
from bedkeeper_gateway.layout import Layout
from bedkeeper_gateway.refusals import Answer, Refusal
from bedkeeper_gateway.runner import obstacle_to

_TOLERATED_LAG_S = 5


def check(name: str, problem: str) -> Answer:
    return {"check": name, "ok": not problem, "detail": problem}


def runner_check(config: Config) -> Answer:
    program = config.runner.command[0]
    # A placeholder or a relative path is known only inside a task.
    is_known = "{" not in program and not program.startswith(".")
    path = config.runner.env.get("PATH", os.getenv("PATH"))
    return check("runner", obstacle_to(program if is_known else "/bin/sh", path, config.runner.user))


def check_host(config: Config, path: Path) -> list[Answer]:
    runner = runner_check(config)
    return [
        check("install", _install()),
        check("keys", _keys(config)),
        check("secrets", _secrets(config, path, has_user=bool(config.runner.user) and runner["ok"])),
        check("state", _state(Layout(config.state))),
        *([check("tls", tls_problem(config))] if config.tls_cert else []),
        runner,
        *asyncio.run(_logins(config)),
    ]


def tls_problem(config: Config) -> str:
    try:
        if config.tls_cert:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_cert, config.tls_key)
    except OSError as error:
        return f"tls_cert and tls_key are not a readable pair: {error.strerror}."
    return ""


def _install() -> str:
    try:
        import_module("bedkeeper_gateway.server")
        import_module("bedkeeper_gateway.runner")
    except ImportError as error:
        return f"{error}. Install the gateway again: pip install '.[gateway]'"
    return ""


def _keys(config: Config) -> str:
    try:
        if config.keys.exists() and RUN in read_keys(config.keys):
            return ""
    except InvalidArgument as error:
        return error.message
    return "There is no run key. Make one with `bedkeeperd gateway new-key`."


def _secrets(config: Config, path: Path, *, has_user: bool) -> str:
    if any(login.password for login in config.logins.values()) and path.stat().st_mode & 0o004:
        return f"Everyone can read the passwords in {path}. Close it with chmod o-r."
    device_keys = [login.private_key for login in config.logins.values() if login.private_key]
    if open_key := next((key for key in device_keys if key.stat().st_mode & 0o004), None):
        return f"Everyone can read the private key {open_key}. Close it with chmod o-r."
    if has_user:
        user = pwd.getpwnam(config.runner.user)
        groups = os.getgrouplist(user.pw_name, user.pw_gid)
        for secret in filter(None, (path, Layout(config.state).private, config.tls_key, *device_keys)):
            if subprocess.call(["test", "-r", secret], user=user.pw_uid, group=user.pw_gid, extra_groups=groups) == 0:
                return f"{user.pw_name}, who runs the bundles, can read {secret}."
    return ""


def _state(layout: Layout) -> str:
    # It creates nothing, since whoever checks may not be the service's user.
    nearest = next(folder for folder in (layout.private, *layout.private.parents) if folder.exists())
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"This user cannot write to {nearest}."
    if layout.journal.exists():
        with Database(layout).transaction() as transaction:
            if (lag := transaction.now - time.time()) > _TOLERATED_LAG_S:
                return f"The clock has stepped back. The gateway's time is {lag:.0f} s ahead of it, and runs slow."
    return ""


async def _logins(config: Config) -> list[Answer]:
    async def try_login(name: str) -> Answer:
        try:
            async with logged_in(name, plain_login(config.device(name))):
                return check(name, "")
        except Refusal as failure:
            return check(name, str(failure))

    return await asyncio.gather(*map(try_login, config.logins))
