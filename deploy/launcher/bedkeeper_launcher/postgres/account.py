"""Whom PostgreSQL runs as. It refuses root."""

import os
import pwd
import subprocess
from contextlib import suppress
from pathlib import Path

from bedkeeper_common.launch_error import LaunchError

_UNPRIVILEGED_USERS = ("postgres", "nobody")


def choose_account(data: Path) -> pwd.struct_passwd:
    """The caller or, for root, the owner of existing data, or else an unprivileged user."""
    if os.geteuid() != 0:
        # Not looked up: a container may run as a user id that has no entry.
        return pwd.struct_passwd((str(os.geteuid()), "", os.geteuid(), os.getegid(), "", "", ""))
    with suppress(KeyError, FileNotFoundError):
        if owner := data.stat().st_uid:
            return pwd.getpwuid(owner)
    for name in _UNPRIVILEGED_USERS:
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise LaunchError("PostgreSQL refuses to run as root, and this machine has no user postgres or nobody. Add one.")


def require_access(account: pwd.struct_passwd, folder: Path, advice: str) -> None:
    """Refuse a folder that the account could not enter. Opening it up is for its owner to decide."""
    if account.pw_uid == os.geteuid():
        return
    for step in [*reversed(folder.parents), folder]:
        if step.exists() and not _can_enter(account, step):
            raise LaunchError(
                f"PostgreSQL refuses to run as root, and its user, {account.pw_name}, cannot enter {step}. {advice}"
            )


def _can_enter(account: pwd.struct_passwd, folder: Path) -> bool:
    # Asked as that user, so that groups and access control lists count.
    test = subprocess.run(["test", "-x", folder], user=account.pw_uid, group=account.pw_gid, extra_groups=[])
    return test.returncode == 0
