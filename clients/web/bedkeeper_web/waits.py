"""A request stays in the queue only while its call is open, so the board keeps that call open for its user."""

import threading
from dataclasses import dataclass, field
from typing import Unpack

from bedkeeper import BookingOptions
from bedkeeper.contract import keys
from bedkeeper.errors import BedkeeperError, LimitExceeded
from bedkeeper_web.auth import Connect, UserRequest

_MOST_PER_USER = 20


@dataclass
class Wait:
    request_id: str
    bed: str
    is_maintenance: bool
    has_answer: threading.Event = field(default_factory=threading.Event)
    is_granted: bool = False
    failure: BedkeeperError | None = None


class Waits:
    """A wait that has failed is kept until its user has dismissed it."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._by_user: dict[str, dict[str, Wait]] = {}

    def book(
        self, user_request: UserRequest, bed: str, duration: str | None, **options: Unpack[BookingOptions]
    ) -> Wait:
        """Returns once it is granted or queued, and raises if it is refused before that."""
        wait = Wait(user_request["request_id"], bed, options.get("maintenance", False))
        user = user_request.me.name
        with self._lock:
            own = self._by_user.setdefault(user, {})
            if len(own) >= _MOST_PER_USER:
                raise LimitExceeded(f"The board keeps {_MOST_PER_USER} requests for you. Withdraw or dismiss one.")
            is_new = own.setdefault(wait.request_id, wait) is wait
            wait = own[wait.request_id]
        if is_new:
            options["on_wait"] = lambda _: wait.has_answer.set()
            threading.Thread(
                target=self._wait_for_booking, args=(wait, user, user_request.token, duration, options), daemon=True
            ).start()
        wait.has_answer.wait()
        if wait.failure:
            self.forget(user, wait.request_id)
            raise wait.failure
        return wait

    def of(self, user: str, bed: str | None = None) -> list[Wait]:
        with self._lock:
            own = list(self._by_user.get(user, {}).values())
        return [wait for wait in own if bed is None or keys.fold(wait.bed) == keys.fold(bed)]

    def forget(self, user: str, request_id: str) -> None:
        with self._lock:
            self._by_user.get(user, {}).pop(request_id, None)

    def _wait_for_booking(
        self, wait: Wait, user: str, token: str, duration: str | None, options: BookingOptions
    ) -> None:
        try:
            with self._connect(token) as lab:
                lab.book(wait.bed, duration=duration, request_id=wait.request_id, **options)
            wait.is_granted = True
            self.forget(user, wait.request_id)
        except BedkeeperError as error:
            wait.failure = error
        finally:
            wait.has_answer.set()
