"""The agent's own TLS certificate and SSH host key. It makes them once, and the hub vouches for them."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

from bedkeeper.contract.agents import CERTIFICATE_NAME
from bedkeeper_agent.state import StateFolder
from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.launch_error import LaunchError

# It is pinned, and ends with the agent, so neither a wrong clock nor the years may stop it. RFC 5280, section 4.1.2.5,
# gives the last date for a certificate that does not expire.
_VALID_FROM, _VALID_UNTIL = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_DAMAGED = "{} is damaged. Delete it, and the agent makes and registers a new one."


def certificate(state: StateFolder) -> str:
    if not state.tls.exists():
        write_durably(state.tls, _new_certificate_and_key())
    try:
        return x509.load_pem_x509_certificate(state.tls.read_bytes()).public_bytes(Encoding.PEM).decode()
    except ValueError as error:
        raise LaunchError(_DAMAGED.format(state.tls)) from error


def ssh_host_key(state: StateFolder) -> str:
    """The public half, as known_hosts has it."""
    if not state.ssh_host_key.exists():
        new = ed25519.Ed25519PrivateKey.generate()
        write_durably(state.ssh_host_key, new.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    try:
        key = load_ssh_private_key(state.ssh_host_key.read_bytes(), None)
    except ValueError as error:
        raise LaunchError(_DAMAGED.format(state.ssh_host_key)) from error
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def _new_certificate_and_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, CERTIFICATE_NAME)])
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), _VALID_FROM, _VALID_UNTIL)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(CERTIFICATE_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, SHA256())
    )
    return signed.public_bytes(Encoding.PEM) + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
