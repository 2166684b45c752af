"""The labs that `bedkeeper login` has put in the user's configuration folder.

Each lab has a file that only `login` and `logout` write. A sign-in's short token has another, which any process may
replace, so that a late refresh can undo neither of those commands. Only their owner can read the files.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from bedkeeper.errors import InvalidArgument

FOLDER_VARIABLE = "BEDKEEPER_CONFIG_DIR"
_CURRENT = "current-lab"


@dataclass(frozen=True)
class RememberedLab:
    address: str
    ca: str
    insecure: bool
    user: str
    token_id: str
    # It has either a token, or the secret of a sign-in.
    token: str = field(default="", repr=False)
    secret: str = field(default="", repr=False)


@dataclass(frozen=True)
class ShortToken:
    """Its times are by this machine's wall clock, which processes share and which runs on during a suspend."""

    token_id: str
    token: str = field(repr=False)
    refresh_at: float
    expires_at: float
    sign_in_ends_at: float


def folder() -> Path:
    if named := os.getenv(FOLDER_VARIABLE):
        return Path(named)
    base = os.getenv("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME")
    # Not `Path.home`, which raises for a container's user who has no home.
    return Path(base or os.path.expanduser("~/.config"), "bedkeeper")  # noqa: PTH111


def current_address() -> str:
    """Of the last `login`. Empty if there is none."""
    return _read(folder() / _CURRENT).strip()


def is_remembered(address: str) -> bool:
    return bool(_read(_file(address, "lab")))


def recall(address: str) -> RememberedLab | None:
    if not (text := _read(path := _file(address, "lab"))):
        return None
    try:
        return RememberedLab(**json.loads(text))
    except (ValueError, TypeError) as error:
        raise InvalidArgument(f"{path} is damaged. Delete it, and run `bedkeeper login {address}`.") from error


def remember(lab: RememberedLab) -> None:
    try:
        _write(_file(lab.address, "lab"), json.dumps(asdict(lab), indent=2))
        _write(folder() / _CURRENT, lab.address)
    except OSError as error:
        raise InvalidArgument(
            f"Cannot write in {folder()}: {error.strerror}. Name another folder with {FOLDER_VARIABLE}."
        ) from error


def forget(address: str) -> None:
    current = [folder() / _CURRENT] if current_address().lower() == address.lower() else []
    for path in (_file(address, "lab"), _file(address, "token"), *current):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InvalidArgument(f"Cannot delete {path}: {error.strerror}.") from error


def saved_token(lab: RememberedLab) -> ShortToken | None:
    with suppress(ValueError, TypeError):
        if (saved := ShortToken(**json.loads(_read(_file(lab.address, "token"))))).token_id == lab.token_id:
            return saved
    return None


def save_token(lab: RememberedLab, token: ShortToken) -> None:
    """It only spares other processes a refresh, so a folder that cannot be written is no error."""
    with suppress(OSError, InvalidArgument):
        if recall(lab.address) == lab:
            _write(_file(lab.address, "token"), json.dumps(asdict(token)))


def _file(address: str, kind: str) -> Path:
    return folder() / f"{kind}-{hashlib.sha256(address.lower().encode()).hexdigest()[:32]}.json"


def _read(path: Path) -> str:
    # A service's user may have a home that it cannot enter, and the variables must work there.
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
