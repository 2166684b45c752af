"""What a broker asks of leases. LabHostService keeps it to the broker's own instruments."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.leases.v1.lease_pb2 import KeyState, Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper.api.orchestrator.v1 import lab_host_service_pb2 as api
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2_grpc import LabHostServiceStub
from bedkeeper.errors import NotAvailableToYou
from bedkeeper_broker.journal import Pin, ShortLease
from bedkeeper_common import logs
from bedkeeper_common.callers import Caller
from bedkeeper_common.peers import Peer

_WATCH_FOR = timedelta(hours=1)


@dataclass(frozen=True)
class KeyView:
    state: KeyState
    # Empty if the lease that was asked for has none of this broker's instruments.
    lease: Lease
    hides_holders: bool

    def holder_as_seen_by(self, caller: Caller) -> str:
        is_hidden = self.hides_holders and not caller.is_admin and self.state.holder != caller.name
        return "" if is_hidden else self.state.holder


class LeaseClient:
    def __init__(self, orchestrator: Peer) -> None:
        self._peer = orchestrator
        self._api = LabHostServiceStub(orchestrator.channel)

    async def read(self, key: str, lease_id: str) -> KeyView:
        found = await self._peer.read(self._api.ReadLeases, api.ReadLeasesRequest(keys=[key], lease_id=lease_id))
        lease = next((each for each in found.leases if each.lease_id == lease_id.lower()), Lease())
        return KeyView(next(iter(found.keys), KeyState()), lease, found.hides_holders)

    def watch(self, key: str) -> AsyncGenerator[object, None]:
        """The first message says that the watch has begun, so no change falls between a read and the next message."""
        return self._peer.follow(self._api.WatchLeases, api.WatchLeasesRequest(keys=[key]), None, lasting=_WATCH_FOR)

    async def check(self, key: str, lease_id: str, holder: str) -> None:
        request = api.CheckHolderRequest(lease_id=lease_id, holder=holder, keys=[key])
        await self._peer.read(self._api.CheckHolder, request)

    async def pin(self, pin: Pin, holder: str) -> int:
        request = api.PinDeviceRequest(
            lease_id=pin.lease_id, holder=holder, key=pin.instrument.key, pin_id=pin.pin_id, is_broker=True
        )
        return (await self._peer.change(self._api.PinDevice, request, None)).fencing_token

    async def unpin(self, pin: Pin, freeze_reason: str) -> None:
        key = pin.instrument.key
        request = api.UnpinDeviceRequest(key=key, pin_id=pin.pin_id, is_broker=True, freeze_reason=freeze_reason)
        try:
            await self._peer.change(self._api.UnpinDevice, request, None)
        except NotAvailableToYou:  # It stays, for an admin to clear.
            logs.warning("pin_set_under_another_name", key=key, pin_id=pin.pin_id)

    async def may_have_lost(self, pin: Pin) -> bool:
        request = api.CheckLostPinRequest(key=pin.instrument.key, pin_id=pin.pin_id)
        return (await self._peer.read(self._api.CheckLostPin, request)).may_be_lost

    async def acquire(self, asked: AcquireLeaseRequest, ticket: str, *, has_lost_an_answer: bool) -> Lease:
        request = api.AcquireShortLeaseRequest(terms=_terms_of(asked), ticket=ticket)
        retrying = Caller(User(), has_lost_an_answer=has_lost_an_answer)
        return (await self._peer.change(self._api.AcquireShortLease, request, retrying)).lease

    async def release(self, key: str, lease_id: str) -> None:
        request = api.ReleaseShortLeaseRequest(lease_id=lease_id, terms=api.ShortLeaseTerms(key=key))
        with suppress(NotAvailableToYou):
            await self._peer.change(self._api.ReleaseShortLease, request, None)

    async def undo(self, asked: ShortLease) -> None:
        """Ends a short lease that may have been granted, or may be yet."""
        request = api.ReleaseShortLeaseRequest(terms=_terms_of(asked.request), user=asked.user.name)
        await self._peer.change(self._api.ReleaseShortLease, request, None)


def _terms_of(asked: AcquireLeaseRequest) -> api.ShortLeaseTerms:
    return api.ShortLeaseTerms(
        key=asked.keys.keys[0], duration=asked.duration, station=asked.station, request_id=asked.request_id
    )
