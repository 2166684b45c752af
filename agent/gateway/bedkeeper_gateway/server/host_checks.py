"""Whether this host is fit to serve: for `check` and for `env_prepare`."""

import asyncio
import os
import pwd
import ssl
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from bedkeeper.errors import InvalidArgument
from bedkeeper_gateway.config import PYTEST, Config
from bedkeeper_gateway.devices.ssh import logged_in, plain_login
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.runner import give_folder_to_user, why_cannot_start
from bedkeeper_gateway.server.auth import RUN, read_keys
from bedkeeper_gateway.server.refusals import Answer, Refusal
from bedkeeper_gateway.state_directory import TRAVERSE_ONLY, StateDirectory, TaskFiles
from bedkeeper_gateway.tasks.isolation import CannotIsolate, sandbox_for
from bedkeeper_gateway.tasks.staging import environment, isolation_rules

_TOLERATED_LAG_S = 5
_NOT_ISOLATED = 'None, as isolation.method is "none". A job can read and change all that its user can.'


def check(name: str, problem: str) -> Answer:
    return {"check": name, "ok": not problem, "detail": problem}


def runner_checks(config: Config) -> list[Answer]:
    """Of the runner's command, and then of its isolation."""
    runner = config.runner
    # A placeholder or a relative path is known only inside a task.
    is_known = "{" not in runner.command[0] and not runner.command[0].startswith(".")
    path = runner.env.get("PATH", os.getenv("PATH"))
    if reason := why_cannot_start(runner.command[0] if is_known else "/bin/sh", path, runner.user):
        return [check("runner", reason)]
    trial = [sys.executable, "-c", "import bedkeeper_gateway.case_logs"] if runner.command == PYTEST else []
    try:
        method, problem = _try_as_a_job(config, trial)
    except CannotIsolate as error:
        return [check("isolation", f"{error} Until then every job is refused.")]
    how = _NOT_ISOLATED if method == "none" else f"By {method}."
    return [
        check("runner", problem and f"A job cannot start pytest: {problem}."),
        check("isolation", "") | {"detail": how},
    ]


def can_isolate(config: Config) -> bool:
    try:
        return _try_as_a_job(config, [])[0] != "none"
    except CannotIsolate:
        return False


def _try_as_a_job(config: Config, command: list[str]) -> tuple[str, str]:
    """How a job would be isolated, and what goes wrong with the command there, if one is given."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(TRAVERSE_ONLY)
        (files := TaskFiles(Path(folder, "private"), Path(folder, "work"))).create()
        env, run_as = (
            environment(files, config.bed) | config.runner.env,
            give_folder_to_user(files.work, config.runner.user),
        )
        sandbox = sandbox_for(isolation_rules(config), env, files, run_as)
        return sandbox.method, sandbox.error_from(command, env, cwd=files.bundle, **run_as) if command else ""


def check_host(config: Config) -> list[Answer]:
    runner = runner_checks(config)
    return [
        check("install", _install()),
        check("keys", _keys(config)),
        check("secrets", _secrets(config, has_user=bool(config.runner.user) and runner[0]["ok"])),
        check("state", _state(StateDirectory(config.state))),
        *([check("tls", tls_problem(config))] if config.tls_cert else []),
        *runner,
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
        import_module("bedkeeper_gateway.server.http")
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


def _secrets(config: Config, *, has_user: bool) -> str:
    path, device_keys = config.path, config.device_keys
    if any(login.password for login in config.logins.values()) and path.stat().st_mode & 0o004:
        return f"Everyone can read the passwords in {path}. Close it with chmod o-r."
    if open_key := next((key for key in device_keys if key.stat().st_mode & 0o004), None):
        return f"Everyone can read the private key {open_key}. Close it with chmod o-r."
    if has_user:
        user = pwd.getpwnam(config.runner.user)
        groups = os.getgrouplist(user.pw_name, user.pw_gid)
        for secret in filter(None, (path, StateDirectory(config.state).private, config.tls_key, *device_keys)):
            if subprocess.call(["test", "-r", secret], user=user.pw_uid, group=user.pw_gid, extra_groups=groups) == 0:
                return f"{user.pw_name}, who runs the bundles, can read {secret}."
    return ""


def _state(state_dir: StateDirectory) -> str:
    # It creates nothing, since whoever checks may not be the service's user.
    nearest = next(folder for folder in (state_dir.private, *state_dir.private.parents) if folder.exists())
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"This user cannot write to {nearest}."
    if state_dir.journal.exists():
        with Database(state_dir).transaction() as transaction:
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
