"""Lets a lease's holder use a device, and ends that use when the lease no longer allows it."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import CheckHolderRequest, WatchLeasesRequest
from bedkeeper.errors import BedkeeperError, FencingStale, Unavailable
from bedkeeper_agent.guard import snapshot
from bedkeeper_agent.guard.device_use import DeviceUse
from bedkeeper_agent.guard.session_pins import SessionPins
from bedkeeper_agent.guard.snapshot import Snapshot
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.latest import Latest
from bedkeeper_common.auth import Authenticator, ServiceTokenRefused
from bedkeeper_common.callers import not_available
from bedkeeper_common.tasks import background, sleep_unless

_TICK = timedelta(milliseconds=200)
_LONGEST_POLL = timedelta(seconds=2)
_WATCH_FOR = timedelta(hours=1)
_DISOWNED = "The hub no longer accepts this agent: it has been removed, or another host has its name."


@dataclass(frozen=True)
class _Pinned:
    # By `snapshot.now`. An earlier snapshot may not have the pins yet.
    since: float
    ids_by_key: dict[str, str]


class DeviceGuard:
    def __init__(self, hub: Hub, authenticator: Authenticator, pins: SessionPins) -> None:
        self._hub = hub
        self._authenticator = authenticator
        self._pins = pins
        self._uses: dict[DeviceUse, _Pinned] = {}
        self._seen: Snapshot | None = None
        self._holders = Latest[dict[str, Lease]]({})
        self._changes = Latest[None](None)
        self._is_outdated = asyncio.Event()

    async def check(self, lease_id: str, user: str, token_id: str, keys: Iterable[str]) -> Lease:
        """Raises unless the user may act on these keys now. It pins nothing, so nothing may be sent on its word."""
        if token_id:
            await self._authenticator.require_unrevoked(token_id)
            if self._authenticator.why_not(token_id, user, FEATURE_BEDS):
                await self._authenticator.refresh()  # The right may be newer than the last poll.
            if self._authenticator.why_not(token_id, user, FEATURE_BEDS):
                raise not_available()
        request = CheckHolderRequest(lease_id=lease_id, holder=user, keys=keys)
        return (await self._hub.peer.read(self._hub.api.CheckHolder, request)).lease

    @asynccontextmanager
    async def use(self, lease_id: str, user: str, token_id: str, *keys: str) -> AsyncIterator[DeviceUse]:
        """Nobody else is granted the keys until the block has been left. So leave it once nothing more can be sent.

        The caller must have proved who `user` is. `token_id` is that user's token, or empty for a job.
        """
        lease_id = (await self.check(lease_id, user, token_id, keys)).lease_id
        seen = await Snapshot.read(self._hub, *keys)
        for key in keys:
            if reason := seen.why_not(lease_id, user, key):
                raise FencingStale(reason, lease_id=lease_id)
        use = DeviceUse(seen.leases[lease_id], user, token_id, keys, seen.deadline_of(seen.leases[lease_id]))
        async with AsyncExitStack() as stack:
            ids = {key: await stack.enter_async_context(self._pins.pinned(lease_id, user, key, seen)) for key in keys}
            self._uses[use] = _Pinned(snapshot.now(), ids)
            self._is_outdated.set()  # A change since the pin may have been read already, and passed over.
            try:
                if not use.is_allowed():
                    raise Unavailable("The hub answered too slowly, so nothing was sent. Try again.")
                yield use
            finally:
                use.end("It has been closed.")
                del self._uses[use]

    async def note_command(self, use: DeviceUse, command_id: str) -> None:
        """Await it before sending a command that would outlive the agent.

        If the agent dies before `forget_command`, the device is frozen when its holder loses it.
        """
        for key in use.keys:
            await self._pins.note_command(command_id, use.lease.lease_id, use.user, key)

    def forget_command(self, command_id: str) -> None:
        self._pins.forget_command(command_id)

    def acted_by(self, token_id: str, user: str) -> str:
        return self._authenticator.acted_by(token_id, user)

    def lease_on(self, key: str) -> Lease | None:
        return self._holders.value.get(key)

    def watch_leases(self) -> AsyncIterator[dict[str, Lease]]:
        """The active lease of each key that has one: once that is known, and whenever a lease or a holder changes."""
        return self._holders.follow()

    def watch_changes(self) -> AsyncIterator[None]:
        """As soon as the hub says that a lease, freeze or pin has changed, and before any of them is read."""
        return self._changes.follow()

    def end_all(self, reason: str) -> None:
        for use in self._uses:
            use.end(reason)

    async def read_forever(self) -> None:
        while True:
            self._is_outdated.clear()
            try:
                self._apply(await Snapshot.read(self._hub))
                pause = self._time_to_next_read()
            except BedkeeperError as error:
                if isinstance(error, ServiceTokenRefused):
                    self.end_all(_DISOWNED)
                pause = _TICK.total_seconds()
            await sleep_unless(self._is_outdated, timedelta(seconds=pause))

    async def watch_forever(self) -> None:
        hub = self._hub
        while True:
            with suppress(BedkeeperError):
                stream = hub.peer.follow(hub.api.WatchLeases, WatchLeasesRequest(), None, lasting=_WATCH_FOR)
                async with aclosing(stream) as changes:
                    async for _ in changes:
                        self._changes.set(None)
                        self._is_outdated.set()
            await asyncio.sleep(_TICK.total_seconds())

    async def tick_forever(self) -> None:
        """Calls nobody, so it keeps time whatever hangs."""
        while True:
            for use in self._uses:
                has_token = use.is_allowed() and use.token_id
                if has_token and (reason := self._authenticator.why_not(use.token_id, use.user, FEATURE_BEDS)):
                    use.end(reason)
            self._publish_holders()
            await asyncio.sleep(_TICK.total_seconds())

    def _apply(self, seen: Snapshot) -> None:
        self._seen = seen
        for use, pinned in self._uses.items():
            if pinned.since > seen.asked_at:
                continue
            for key, pin_id in pinned.ids_by_key.items():
                if reason := seen.why_not(use.lease.lease_id, use.user, key):
                    use.end(reason)
                elif (pin := seen.session_pin(key)) is None or pin.pin_id != pin_id:
                    use.end(f"An admin has cleared the agent's pin on {key}.")
            if not use.ended.is_set():
                use.lease = seen.leases[use.lease.lease_id]
                use.deadline = seen.deadline_of(use.lease)
        self._publish_holders()
        self._pins.freeze_for_orphans(seen)
        self._pins.clear_inherited(seen)

    def _time_to_next_read(self) -> float:
        """A heartbeat is no event, so a lease is read again well before it would run out."""
        assert self._seen is not None
        left = [self._seen.deadline_of(lease) - snapshot.now() for lease in self._holders.value.values()]
        return min([_LONGEST_POLL.total_seconds(), *(max(each / 3, _TICK.total_seconds()) for each in left)])

    def _publish_holders(self) -> None:
        if self._seen is None:
            return
        holders = self._seen.holders()
        if self._holders.is_known and _who_holds(holders) == _who_holds(self._holders.value):
            self._holders.value = holders
        else:
            self._holders.set(holders)


def _who_holds(holders: dict[str, Lease]) -> dict[str, tuple[str, str]]:
    return {key: (lease.lease_id, lease.holder) for key, lease in holders.items()}


@asynccontextmanager
async def running_guard(hub: Hub, authenticator: Authenticator, state: Path) -> AsyncIterator[DeviceGuard]:
    """The state folder must be locked. Whatever has uses must stop before this block ends."""
    async with AsyncExitStack() as stack:
        pins = SessionPins(hub, state / "pins.sqlite")
        stack.push_async_callback(pins.close)
        guard = DeviceGuard(hub, authenticator, pins)
        for loop in (guard.read_forever, guard.watch_forever, guard.tick_forever):
            await stack.enter_async_context(background(loop()))
        stack.callback(guard.end_all, "The agent is stopping.")
        yield guard
