"""Who is calling. Only the SHA-256 of each key is stored, and the file is read for every request."""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from bedkeeper.contract.digests import is_sha256
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.durable_files import write_durably
from bedkeeper_gateway.config import read_toml

RUN, ADMIN = "run", "admin"
ACTOR_HEADER = "X-Circle-Hub-Actor"
# No colon, so that no actor can spell another subject.
ACTOR = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@/-]{0,127}")


@dataclass(frozen=True)
class Caller:
    role: str
    actor: str = ""

    @property
    def subject(self) -> str:
        """What owns leases, requests and tasks."""
        return f"{self.role}:{self.actor}" if self.actor else self.role


def read_keys(path: Path) -> dict[str, str]:
    digests = {role: str(digest).lower() for role, digest in read_toml(path).items()}
    is_sound = digests.keys() <= {RUN, ADMIN} and all(is_sha256(each) for each in digests.values())
    if not is_sound or len(set(digests.values())) < len(digests):
        raise InvalidArgument(f"{path} may hold only run and admin, each the SHA-256 of a different key, in hex.")
    return digests


def role_of(key: str, digests: dict[str, str]) -> str | None:
    return next((role for role, digest in digests.items() if hmac.compare_digest(digest, _digest(key))), None)


def new_key(path: Path, role: str) -> str:
    """It replaces the role's old key at once."""
    key = secrets.token_urlsafe(32)
    digests = (read_keys(path) if path.exists() else {}) | {role: _digest(key)}
    # Digests of random keys are no secret, and the service's user must read what root has written.
    write_durably(path, "".join(f'{name} = "{digest}"\n' for name, digest in digests.items()).encode(), mode=0o644)
    return key


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
