"""How long an agent's credentials last, and what an agent may say about itself."""

import hashlib
import re
from datetime import timedelta

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from bedkeeper.api.identity.v1.agent_service_pb2 import AgentEndpoint
from bedkeeper.contract.agents import SECRET_BYTES, checked_host
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.arguments import checked_text

DEFAULT_CODE_LIFETIME = timedelta(days=1)
_LONGEST_CODE_LIFETIME = timedelta(days=30)
TOKEN_LIFETIME = timedelta(days=30)
TICKET_LIFETIME = timedelta(minutes=10)
_LONGEST_CERTIFICATE = 8192
_HOST_KEY = re.compile(r"[a-z0-9@.-]{1,64} [A-Za-z0-9+/=]{1,2048}")
_VERSION = re.compile(r"[A-Za-z0-9.+!_-]{0,64}")
_PORTS = range(1, 65536)


def checked_code_lifetime(lifetime: timedelta) -> timedelta:
    if lifetime > _LONGEST_CODE_LIFETIME:
        raise LimitExceeded(f"A join code lasts at most {_LONGEST_CODE_LIFETIME.days} days.")
    return lifetime


def checked_digest(digest: bytes) -> bytes:
    if len(digest) != hashlib.sha256().digest_size:
        raise InvalidArgument("Give the SHA-256 of the code's secret as code_digest.")
    return digest


def digest_of(secret: bytes) -> bytes:
    if len(secret) != SECRET_BYTES:
        raise InvalidArgument(f"A secret of an agent or a join code has {SECRET_BYTES} bytes.")
    return hashlib.sha256(secret).digest()


def checked_version(version: str) -> str:
    if not _VERSION.fullmatch(version):
        raise InvalidArgument(f"{version[:80]!r} is not a version.")
    return version


def checked_endpoint(endpoint: AgentEndpoint) -> AgentEndpoint:
    """Strict, since clients put these into URLs and into OpenSSH's files."""
    if not all(port in _PORTS for port in (endpoint.grpc_port, endpoint.https_port, endpoint.ssh_port)):
        raise InvalidArgument("An agent has three ports, each from 1 to 65535.")
    if not _HOST_KEY.fullmatch(endpoint.ssh_host_key):
        raise InvalidArgument("The SSH host key is not a key type, a space and the key in base64.")
    pem = checked_text(endpoint.certificate, "certificate", _LONGEST_CERTIFICATE).encode()
    try:
        certificate = x509.load_pem_x509_certificate(pem)
    except ValueError as error:
        raise InvalidArgument("The certificate is not in PEM.") from error
    return AgentEndpoint(
        host=checked_host(endpoint.host),
        grpc_port=endpoint.grpc_port,
        https_port=endpoint.https_port,
        ssh_port=endpoint.ssh_port,
        certificate=certificate.public_bytes(Encoding.PEM).decode(),
        ssh_host_key=endpoint.ssh_host_key,
    )
