"""What the hub, agents and clients agree on about agents: names, hosts, presence and join codes."""

import base64
import ipaddress
import re
import zlib
from contextlib import suppress
from datetime import timedelta

from google.protobuf.message import DecodeError

from bedkeeper.api.identity.v1.agent_service_pb2 import JoinCode
from bedkeeper.errors import InvalidArgument

# The name in every agent's certificate. A certificate is pinned, so an agent can move without needing another.
CERTIFICATE_NAME = "bedkeeper-agent"
SECRET_BYTES = 32
ANNOUNCE_PERIOD = timedelta(seconds=10)
ABSENT_AFTER = 3 * ANNOUNCE_PERIOD
# A code must fit in one argument of a command.
MAX_CODE_CA_BYTES = 32 * 1024
_CODE_PREFIX = "bkjoin-"
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,252}")


def agent_name(typed: str) -> str:
    name = typed.strip().lower()
    if not (typed.strip().isascii() and _NAME.fullmatch(name)):
        raise InvalidArgument(
            f"{typed[:80]!r} cannot name an agent. Use 1 to 64 of a-z, 0-9 and . _ -, starting with a letter or digit."
        )
    return name


def checked_host(host: str) -> str:
    """A name or an IP address that others could connect to."""
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_unspecified:
            raise InvalidArgument(f"Nobody can connect to {host}. Give this machine's name or address.")
        if "%" not in host:
            return host
    if not _HOST_NAME.fullmatch(host):
        raise InvalidArgument(f"{host[:80]!r} is not a host's name or IP address. Give it with no port.")
    return host


def format_join_code(code: JoinCode) -> str:
    return _CODE_PREFIX + base64.urlsafe_b64encode(zlib.compress(code.SerializeToString())).decode().rstrip("=")


def parse_join_code(typed: str) -> JoinCode:
    """Line breaks from copying are ignored. zlib's checksum finds a code that was cut or mistyped."""
    text = "".join(typed.split())
    with suppress(ValueError, zlib.error, DecodeError):
        unpacker = zlib.decompressobj()
        packed = base64.urlsafe_b64decode(text.removeprefix(_CODE_PREFIX) + "==")
        code = JoinCode.FromString(unpacker.decompress(packed, 2 * MAX_CODE_CA_BYTES))
        if unpacker.eof and len(code.secret) == SECRET_BYTES:
            return code
    raise InvalidArgument(
        f"That is not a whole join code. Copy all that `bedkeeper agent add` printed, from {_CODE_PREFIX!r} on."
    )
