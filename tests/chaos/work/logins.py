"""Tasks that log in to real OpenSSH."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf

import asyncssh

from bedkeeper.errors import BedkeeperError
from tests.chaos.checks import CUT_WITHIN_S
from tests.chaos.stack import APPLIANCES, SHELL
from tests.support.logins import connect

_NOTE_LINES = 'while read line; do echo "$line $(date +%s.%N)" >> typed; echo noted; done'


class _Typist:
    """Goes on typing whatever becomes of the lease, until the session is cut or `give_up_at` has passed."""

    def __init__(self, user, lease, threads):
        self._user, self._lease = user, lease
        self.login, self.give_up_at, self._has_typed = None, inf, threading.Event()
        self.typing = threads.submit(self.type, "session")
        self.typing.add_done_callback(lambda _: self._has_typed.set())
        # On a busy machine, every lease would otherwise end before its login had been given.
        self._has_typed.wait(15 if user.happens(0.7) else 0)

    def give_up_in(self, seconds):
        self.give_up_at = time.monotonic() + seconds

    def type(self, action):
        with suppress(BedkeeperError, OSError, asyncssh.Error), self._user.call(action, self._lease) as call:
            self.login = self.login or self._user.lab.logins.ssh(f"{SHELL}/lb0")
            asyncio.run(asyncio.wait_for(self._type_lines(call), 60 + CUT_WITHIN_S))

    async def _type_lines(self, call):
        async with connect(self.login) as ssh, ssh.create_process(_NOTE_LINES) as process:
            while time.monotonic() < self.give_up_at:
                process.stdin.write(f"{self._lease.lease_id} {self._user.name}\n")
                if not await process.stdout.readline():
                    return
                call.result = "typed"
                self._has_typed.set()
                await asyncio.sleep(0.03)


def log_in(user):
    """Often a colleague types too, until the share or the lease ends. The holder may cycle the power, once."""
    ending = user.chance.choice(("release", "release", "transfer", "expire"))
    booking = user.book(SHELL, "2s" if ending == "expire" else "1h")
    lease = booking.lease
    with ThreadPoolExecutor(2) as threads:
        typists = [_Typist(user, lease, threads)]
        try:
            with suppress(BedkeeperError):
                if user.happens(0.6):
                    user.share(lease)
                    typists.append(_Typist(user.colleague, lease, threads))
                time.sleep(user.chance.uniform(0.3, 1.8))
                if user.happens(0.5):
                    with user.call("cycle", lease) as call:
                        call.result = booking.power("lb0", "cycle", request_id=call.tag)
                if typists[1:] and user.happens(0.5):
                    _cut_off(user, lease, typists[1])
            if ending == "transfer":
                with suppress(BedkeeperError), user.call("transfer", lease) as call:
                    user.lab.leases.transfer(lease, user.heir.name, request_id=call.tag)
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
