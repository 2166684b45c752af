"""One visit to a device: any reset, then its probes and health commands. Only a reboot takes a new login."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import asyncssh

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, DeviceProbe
from bedkeeper.api.leases.v1.fitness_pb2 import RESET_OUTCOME_DONE, RESET_OUTCOME_FAILED
from bedkeeper.contract.durations import format_duration
from bedkeeper.errors import DeviceUnavailable, Unavailable
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.fitness.journal import Reset
from bedkeeper_common.probe_values import Unreadable, captured_in, wired_addresses
from bedkeeper_common.terminal_escapes import without_escapes
from bedkeeper_gateway.devices.login import DeviceLogin, secrets_in
from bedkeeper_gateway.devices.rebooting import (
    POLL_INTERVAL_S,
    REBOOT_DESPITE_FAILURE_WITHIN,
    RebootWatch,
    Seen,
    boot_id,
)
from bedkeeper_gateway.devices.replies import Reply
from bedkeeper_gateway.devices.ssh import Session, logged_in
from bedkeeper_gateway.server.masking import Mask
from bedkeeper_gateway.server.refusals import Refusal

# Two tries and the pause between them end within the minute for which a request sits out a check.
_CHECK_TIME_LIMIT = timedelta(seconds=25)
_RESET_TIME_LIMIT = timedelta(minutes=10)
_LONGEST_QUOTE = 300

SendReset = Callable[[], Awaitable[Reset]]


@dataclass
class Observations:
    # In words for users. Empty if the device passed.
    problem: str = ""
    # None if it was not read.
    builds: list[str] | None = None
    addresses: list[str] | None = None
    # Trying again soon might lock the account.
    is_login_refused: bool = False


def check_time_limit(device: AssignedDevice) -> timedelta:
    return device.check_time_limit.ToTimedelta() or _CHECK_TIME_LIMIT


async def check_device(
    logins: DeviceLogins, device: AssignedDevice, reset: Callable[[SendReset], Awaitable[None]] | None = None
) -> Observations:
    """`reset` is called only once the login has worked, so a device that is off is provably sent nothing."""
    name, limit, found = device.facts.name, check_time_limit(device), Observations()
    clock, doing = asyncio.get_running_loop().time, "a login"
    try:
        login = await asyncio.to_thread(logins.login, device)
        async with asyncio.timeout(limit.total_seconds()) as timeout, logged_in(name, login) as session:
            visit = _Visit(device, login, session, Mask(secrets_in(login)))
            if reset:
                timeout.reschedule(None)
                await reset(visit.send_reset)
                timeout.reschedule(clock() + limit.total_seconds())
            if visit.has_rebooted:
                timeout.reschedule(None)
                found = await check_device(logins, device)
            elif not visit.is_cut:
                doing = "its probes"
                await visit.probe(found)
                for command in () if found.problem else device.health:
                    doing = f"the health command {command!r}"
                    if (reply := await session.ask(command, timeout=None)).is_error:
                        found.problem = f"{name} failed {doing}{visit.last_words(reply)}."
                        break
            else:
                found.problem = f"{name} was not checked after its reset."
    except (DeviceUnavailable, Unavailable) as error:
        found.problem = error.message
    except Refusal as refusal:
        found.problem = str(refusal)
        found.is_login_refused = isinstance(refusal.__cause__, asyncssh.PermissionDenied)
    except TimeoutError:
        found.problem = f"{name} did not answer {doing} within {format_duration(limit)}."
    return found


@dataclass
class _Visit:
    device: AssignedDevice
    login: DeviceLogin
    session: Session
    mask: Mask
    # A command's end was not seen, so its output could be taken for the next one's.
    is_cut: bool = False
    has_rebooted: bool = False

    async def send_reset(self) -> Reset:
        limit = self.device.reset_time_limit.ToTimedelta() or _RESET_TIME_LIMIT
        commands, reboot_wait = list(self.device.reset), self.device.reset_reboot_wait.ToTimedelta()
        rejection = None
        try:
            async with asyncio.timeout(limit.total_seconds()):
                boot_before = await boot_id(self.session) if reboot_wait else ""
                for command in commands[:-1] if reboot_wait else commands:
                    if failure := await self._send(command):
                        return failure
                if not reboot_wait:
                    return Reset(RESET_OUTCOME_DONE)
                self.is_cut = True
                self.session.expect_reboot()
                with suppress(Refusal):  # The reboot has cut the session.
                    rejection = await self._send(commands[-1])
        except (Refusal, TimeoutError) as error:
            self.is_cut = True
            await self.session.stop_command()  # Or it could run on beside the next reset, and under the next holder.
            return Reset.unknown(
                str(error) or f"it did not end within {format_duration(limit)}, and may still be running."
            )
        return await self._await_reboot(boot_before, reboot_wait, rejection)

    async def _send(self, command: str) -> Reset | None:
        """Gives the failure, if it is one."""
        if not (reply := await self.session.ask(command, timeout=None)).is_error:
            return None
        why = f"The reset of {self.session.name} failed at {command!r}{self.last_words(reply)}."
        return Reset(RESET_OUTCOME_FAILED, why)

    async def _await_reboot(self, boot_before: str, longest: timedelta, rejection: Reset | None) -> Reset:
        await asyncio.sleep(POLL_INTERVAL_S)
        watch = RebootWatch(self.session.name, self.login, boot_before)
        if rejection and await watch.wait(REBOOT_DESPITE_FAILURE_WITHIN) is Seen.NOT_DOWN_YET:
            return rejection
        if await watch.wait(longest) is not Seen.BACK:
            return Reset.unknown(watch.why_not_back(longest).strip())
        self.has_rebooted = True
        return Reset(RESET_OUTCOME_DONE)

    async def probe(self, found: Observations) -> None:
        """One probe's failure does not keep the other's reading from the record."""
        device = self.device
        try:
            if device.address_probe.command:
                values = await self._read(device.address_probe)
                found.addresses = wired_addresses(values, device.facts.addresses, self.session.address)
        except Unreadable as error:
            found.problem = f"Cannot read the addresses of {device.facts.name}. {error}"
        try:
            if device.build_probe.command:
                found.builds = await self._read(device.build_probe)
        except Unreadable as error:
            found.problem = found.problem or f"Cannot read the build of {device.facts.name}. {error}"

    def last_words(self, reply: Reply) -> str:
        lines = without_escapes(self.mask.apply(reply.output)).strip().splitlines()
        return f": {_quote(lines[-1]).rstrip('.')}" if lines else ""

    async def _read(self, probe: DeviceProbe) -> list[str]:
        reply = await self.session.ask(probe.command, timeout=None)
        if reply.is_error:
            raise Unreadable(f"The device rejected {probe.command!r}{self.last_words(reply)}.")
        if reply.is_truncated:
            raise Unreadable(f"The output of {probe.command!r} is too long.")
        captured = captured_in(self.mask.apply(reply.output), re.compile(probe.pattern))
        if not (values := list(dict.fromkeys(_quote(each) for each in captured if each))):
            raise Unreadable(f"Nothing in the output of {probe.command!r} matches the probe's pattern.")
        return values


def _quote(text: str) -> str:
    """PostgreSQL stores no NUL."""
    text = text.replace("\0", "\ufffd")
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
