"""Tasks that log in to real OpenSSH, and attach to a console."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf

import asyncssh

from bedkeeper.errors import BedkeeperError, NotFound
from tests.chaos.checks import CUT_WITHIN_S
from tests.chaos.lab_host import APPLIANCES, SHELL
from tests.chaos.serial_device import LINE
from tests.support.logins import connect

_NOTE_LINES = 'while read line; do echo "$line $(date +%s.%N)" >> typed; echo noted; done'


class Typist:
    """Goes on typing whatever becomes of the lease, until the session is cut or `give_up_at` has passed."""

    def __init__(self, user, lease, threads, *, bed=SHELL, pause=0.03, on_console=False):
        self._user, self._lease, self._bed, self._pause, self._on_console = user, lease, bed, pause, on_console
        self.login, self.give_up_at, self._has_typed = None, inf, threading.Event()
        self.typing = threads.submit(self.type, "console" if on_console else "session")
        self.typing.add_done_callback(lambda _: self._has_typed.set())
        # On a busy machine, every lease would otherwise end before its login had been given.
        self._has_typed.wait(15 if user.happens(0.7) else 0)

    def give_up_in(self, seconds):
        self.give_up_at = time.monotonic() + seconds

    def type(self, action):
        with suppress(BedkeeperError, OSError, asyncssh.Error), self._user.call(action, self._lease) as call:
            self.login = self.login or self._get_login()
            typing = self._type_on_console(call) if self._on_console else self._type_lines(call)
            asyncio.run(asyncio.wait_for(typing, 60 + CUT_WITHIN_S))

    def _get_login(self):
        """The heir may have been given the next lease by now."""
        for lease, answer in self._user.lab.logins.on_bed(self._bed):
            if lease.lease_id == self._lease.lease_id:
                return (answer.consoles if self._on_console else answer.logins)["lb0"]
        raise NotFound("The lease is no longer theirs.")

    async def _type_on_console(self, call):
        """It does not wait for an echo, which the agent may leave out."""
        own, holding = f"{self._lease.lease_id} {self._user.name} ", f"{self._lease.lease_id} of {self._lease.holder}"
        async with connect(self.login) as ssh, ssh.create_process() as process:
            while time.monotonic() < self.give_up_at and not process.stdout.at_eof():
                process.stdin.write(f"{own}{time.time():.6f}\n")
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.1):
                        while line := await process.stdout.readline():
                            self._user.history.screens.extend((holding, found[0]) for found in LINE.finditer(line))
                            if line.startswith(own):
                                call.result = "typed"
                                self._has_typed.set()

    async def _type_lines(self, call):
        async with connect(self.login) as ssh, ssh.create_process(_NOTE_LINES) as process:
            while time.monotonic() < self.give_up_at:
                process.stdin.write(f"{self._lease.lease_id} {self._user.name}\n")
                if not await process.stdout.readline():
                    return
                call.result = "typed"
                self._has_typed.set()
                await asyncio.sleep(self._pause)


def log_in(user):
    """Often a colleague types too, until the share or the lease ends. The holder may cycle the power, once."""
    ending = user.chance.choice(("release", "release", "transfer", "expire"))
    booking = user.book(SHELL, "2s" if ending == "expire" else "1h")
    lease = booking.lease
    with ThreadPoolExecutor(4) as threads:
        typists, colleague = [Typist(user, lease, threads)], None
        try:
            with suppress(BedkeeperError):
                if user.happens(0.6):
                    typists.append(Typist(user, lease, threads, on_console=True))
                if user.happens(0.6):
                    user.share(lease)
                    typists.append(colleague := Typist(user.colleague, lease, threads, on_console=user.happens(0.4)))
                time.sleep(user.chance.uniform(0.3, 1.8))
                if user.happens(0.5):
                    with user.call("cycle", lease) as call:
                        call.result = booking.power("lb0", "cycle", request_id=call.tag)
                if colleague and user.happens(0.5):
                    _cut_off(user, lease, colleague)
            if ending == "transfer":
                with suppress(BedkeeperError):
                    with user.call("transfer", lease) as call:
                        passed = user.lab.leases.transfer(lease, user.heir.name, request_id=call.tag)
                    typists.append(Typist(user.heir, passed, threads, on_console=True))
            for each in (user, user.heir) if ending != "expire" else ():
                with suppress(BedkeeperError):
                    each.release(lease)
        finally:
            for typist in typists:
                typist.give_up_in(5)
        for typist in typists:
            typist.typing.result()


def _cut_off(user, lease, colleague):
    """The lease goes on meanwhile, so only the unshare can end the session. The old login is then tried again."""
    user.unshare(lease)
    colleague.give_up_in(CUT_WITHIN_S + 5)
    colleague.typing.result()
    if colleague.login:
        if user.happens(0.5):
            user.share(lease)
        colleague.give_up_in(2)
        colleague.type("old_login")


def soil(user):
    """Looks for what an earlier holder has left, and leaves something."""

    async def look(login):
        async with connect(login) as ssh:
            return await ssh.run(f"cat dirt 2> /dev/null; echo {booking.lease_id} > dirt", check=True)

    is_left_to_expire, bed = user.happens(0.2), user.chance.choice((*APPLIANCES, None))
    booking = user.book(bed, "2s" if is_left_to_expire else "1h", need="appliance")
    with suppress(BedkeeperError, OSError, asyncssh.Error), user.call("look", booking.lease) as call:
        answer = asyncio.run(asyncio.wait_for(look(booking.login("lb0")), 30))
        call.keys, call.result = list(booking.lease.keys) * (answer.exit_status == 0), answer.stdout.strip()
    if user.happens(0.05):
        with suppress(BedkeeperError), user.call("report", booking.lease):
            user.lab.report(booking.bed, "it rattles")
    if not is_left_to_expire:
        user.release(booking.lease)
