"""What `bedkeeperd agent secret` does. It works on the state folder, whether or not the agent is running."""

import getpass
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bedkeeper.errors import InvalidArgument
from bedkeeper_agent.secret_store import LONGEST_SECRET, SecretStore, is_private_key, secret_in


def store_secret(state: Path, name: str) -> str:
    # First, so that nobody types a password only to hear that the folder is wrong.
    list_secrets(state)
    secret = secret_in(_typed_password() if sys.stdin.isatty() else sys.stdin.buffer.read(LONGEST_SECRET + 1))
    with _as_owner_of(state) as store:
        replaced = store.put(name, secret)
    return f"{'Replaced' if replaced else 'Stored'} the {_kind(secret)} {name}. The next login uses it."


def list_secrets(state: Path) -> dict[str, str]:
    """The kind of each, by name."""
    with _as_owner_of(state) as store:
        return {name: _kind(store.get(name)) for name in store.names()}


def remove_secret(state: Path, name: str) -> str:
    with _as_owner_of(state) as store:
        store.remove(name)
    return f"Removed the secret {name}."


def _kind(secret: str) -> str:
    return "private key" if is_private_key(secret) else "password"


def _typed_password() -> bytes:
    try:
        password = getpass.getpass("Password (for a private key, add `< FILE` to the command): ")
        if getpass.getpass("Again: ") != password:
            raise InvalidArgument("The two differ, so nothing was stored.")
    except EOFError:
        raise InvalidArgument("No password was typed, so nothing was stored.") from None
    return password.encode(errors="surrogateescape")


@contextmanager
def _as_owner_of(state: Path) -> Iterator[SecretStore]:
    """Root acts as the agent's user, who then owns the files, and whose links can lead root nowhere."""
    user, group = os.geteuid(), os.getegid()
    try:
        folder = state.stat()
        if user == 0:
            os.setegid(folder.st_gid)
            os.seteuid(folder.st_uid)
        elif user != folder.st_uid:
            raise InvalidArgument(f"{state} is another user's. Run this as the agent's user, or as root.")
        yield SecretStore(state)
    except OSError as error:
        raise InvalidArgument(
            f"Cannot use {state}: {error.strerror}. Give the --state that `bedkeeperd agent run` was given."
        ) from error
    finally:
        os.seteuid(user)
        os.setegid(group)
