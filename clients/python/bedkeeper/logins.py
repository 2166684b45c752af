"""A way onto one device."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Login:
    """An SSH account on the device's agent, which works while the lease lasts. Any SSH library can use it."""

    host: str
    port: int
    username: str
    password: str = field(repr=False)
    # The server's public key, such as "ssh-ed25519 AAAA...".
    host_key: str
