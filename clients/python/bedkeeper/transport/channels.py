"""How every Bedkeeper program connects to a service."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from bedkeeper.api.identity.v1.agent_service_pb2 import AgentEndpoint
from bedkeeper.contract.addresses import address_of, hosts_in, is_loopback
from bedkeeper.contract.agents import CERTIFICATE_NAME
from bedkeeper.contract.limits import MAX_MESSAGE_BYTES
from bedkeeper.errors import InvalidArgument
from bedkeeper.transport.forks import open_grpc

SHARED_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # While a call is open, each end notices within ten seconds that the other has lost its power or its network.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    # A fixed window that suits a LAN, in place of the pings that size it, which follow most short calls.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1024 * 1024),
    # Nothing reads its counters.
    ("grpc.enable_channelz", 0),
)
_OPTIONS = (
    *SHARED_OPTIONS,
    # gRPC's back-off grows to two minutes, which would outlast a lease's TTL after a short restart.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Channels in one process otherwise share a connection, and with it another channel's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # Of several addresses a channel takes one at random, keeps to it, and moves on when it fails.
    ("grpc.service_config", '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'),
    # A replica that comes back may have a new address, which gRPC would not look up for 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
)


def _target(address: str) -> str:
    """Replicas are one name with several addresses, or a list, in which gRPC takes only IP addresses."""
    if "," not in address:
        return address
    with suppress(ValueError):
        [version] = {ipaddress.ip_address(host).version for host in hosts_in(address)}
        return f"ipv{version}:{''.join(address.split())}"
    raise InvalidArgument(
        f"In the list {address}, give IP addresses of one family. Or give one name that has them all."
    )


@dataclass(frozen=True)
class Transport:
    """Tokens cross a network only under TLS, unless `insecure` says that something else, such as a mesh, encrypts."""

    ca: Path | None = None
    insecure: bool = False

    def channel(self, address: str) -> grpc.Channel:
        return open_grpc(lambda: self._channel(address))

    def aio_channel(self, address: str, interceptors: Sequence[Any] | None = None) -> grpc.aio.Channel:
        return open_grpc(lambda: self._aio_channel(address, interceptors))

    def _channel(self, address: str) -> grpc.Channel:
        credentials = self._credentials(address)
        if credentials is None:
            return grpc.insecure_channel(_target(address), _options(address))
        return grpc.secure_channel(_target(address), credentials, _options(address))

    def _aio_channel(self, address: str, interceptors: Sequence[Any] | None) -> grpc.aio.Channel:
        credentials = self._credentials(address)
        if credentials is None:
            return grpc.aio.insecure_channel(_target(address), _options(address), interceptors=interceptors)
        return grpc.aio.secure_channel(_target(address), credentials, _options(address), interceptors=interceptors)

    def _credentials(self, address: str) -> grpc.ChannelCredentials | None:
        if self.ca is None:
            return None if self.insecure or is_loopback(address) else grpc.ssl_channel_credentials()
        try:
            return grpc.ssl_channel_credentials(self.ca.read_bytes())
        except OSError as error:
            raise InvalidArgument(f"Cannot read the CA file {self.ca}: {error.strerror}.") from error


def agent_channel(endpoint: AgentEndpoint) -> grpc.Channel:
    """Always under TLS, and only to the holder of the certificate that the agent registered."""
    address = address_of(endpoint.host, endpoint.grpc_port)
    options = [*_options(address), ("grpc.ssl_target_name_override", CERTIFICATE_NAME)]
    certificate = endpoint.certificate.encode()
    # With the scheme, a host that is named "unix" is still a host.
    return open_grpc(
        lambda: grpc.secure_channel(f"dns:///{address}", grpc.ssl_channel_credentials(certificate), options)
    )


def _options(address: str) -> list[tuple[str, object]]:
    # The replicas in a list share a certificate, which is checked for the first.
    first = [("grpc.default_authority", address.partition(",")[0].strip())] if "," in address else []
    # gRPC sends even loopback connections through $https_proxy.
    return [*_OPTIONS, *first, ("grpc.enable_http_proxy", int(not is_loopback(address)))]
