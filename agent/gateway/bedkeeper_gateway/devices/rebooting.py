"""Waits for a device that was told to reboot. One that answers may not have gone down yet, so that proves nothing."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from enum import Enum, auto

import asyncssh

from bedkeeper.contract.durations import format_duration
from bedkeeper_gateway.devices.login import DeviceLogin
from bedkeeper_gateway.devices.ssh import Session, logged_in
from bedkeeper_gateway.server.refusals import Refusal, Stage

POLL_INTERVAL_S, _SLOWEST_POLL_S = 1, 10
# With the time at which process 1 started, since a container has its host's boot id.
_BOOT_ID = "cat /proc/sys/kernel/random/boot_id && sed 's/.*) //' /proc/1/stat 2>/dev/null | cut -d' ' -f20"
_BOOT_ID_TIMEOUT = timedelta(seconds=20)
# A reboot may kill the command that asked for it, which then looks like a failure.
REBOOT_DESPITE_FAILURE_WITHIN = timedelta(seconds=5)


class Seen(Enum):
    NOT_DOWN_YET = auto()
    DOWN = auto()
    BACK = auto()
    NEW_HOST_KEY = auto()


async def boot_id(device: Session) -> str:
    """Empty if the device has none."""
    if device.platform != "linux":
        return ""
    reply = await device.ask(_BOOT_ID, timeout=_BOOT_ID_TIMEOUT)
    return "" if reply.is_error else reply.output.strip()


class RebootWatch:
    """A device is back once it has another boot id. One with none must have been unreachable, and then take a login."""

    def __init__(
        self, name: str, login: DeviceLogin, boot_before: str, on_down: Callable[[], object] = lambda: None
    ) -> None:
        self._on_down = on_down
        self._name = name
        self._login = login
        self._boot_before = boot_before
        self._was_unreachable = False
        self.seen = Seen.NOT_DOWN_YET
        # Why the last login failed.
        self.failure = ""

    async def wait(self, longest: timedelta) -> Seen:
        started = time.monotonic()
        while True:
            before, self.seen = self.seen, await self._look()
            if self.seen is Seen.DOWN and before is not Seen.DOWN:
                self._on_down()
            elapsed = time.monotonic() - started
            if self.seen in (Seen.BACK, Seen.NEW_HOST_KEY) or elapsed >= longest.total_seconds():
                return self.seen
            # A slow look could miss all of the time that it is down.
            pause = min(elapsed / 20, _SLOWEST_POLL_S) if self._was_unreachable or self._boot_before else 0
            await asyncio.sleep(max(pause, POLL_INTERVAL_S))

    def why_not_back(self, waited: timedelta) -> str:
        name, wait = self._name, format_duration(waited, parts=2)
        if self.seen is Seen.NEW_HOST_KEY:
            return f"{name} came back from its reboot with a new host key. {self.failure}"
        if self.seen is Seen.DOWN:
            return f"{name} went down, and did not come back within {wait}. {self.failure}"
        return f"{name} was not seen to reboot within {wait}, and may yet do so."

    async def _look(self) -> Seen:
        try:
            async with logged_in(self._name, self._login) as device:
                if not self._boot_before:
                    return Seen.BACK if self._was_unreachable else Seen.NOT_DOWN_YET
                if not (boot := await boot_id(device)):
                    raise Refusal(Stage.DEVICE, f"{self._name} did not give its boot id.")
                return Seen.NOT_DOWN_YET if boot == self._boot_before else Seen.BACK
        except Refusal as refusal:
            self.failure, cause = str(refusal), refusal.__cause__
            if isinstance(cause, asyncssh.HostKeyNotVerifiable) or (
                isinstance(cause, asyncssh.KeyExchangeFailed) and "host key" in cause.reason
            ):
                return Seen.NEW_HOST_KEY
            self._was_unreachable |= not isinstance(cause, asyncssh.PermissionDenied)
            return Seen.DOWN
