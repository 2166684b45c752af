"""Lets the threads that share a lease take turns on its devices."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._locks: dict[str, threading.RLock] = defaultdict(threading.RLock)
        # By thread id.
        self._working: Counter[int] = Counter()
        self._pausing: set[int] = set()

    @contextmanager
    def take(self, device: str) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            # Before the device's lock, or a thread that waits here could keep one that is working from finishing.
            self._changed.wait_for(lambda: self._working[me] or not self._pausing)
            self._working[me] += 1
            lock = self._locks[device]
        try:
            with lock:
                yield
        finally:
            with self._changed:
                self._working -= Counter([me])
                self._changed.notify_all()

    def is_taken_by_this_thread(self) -> bool:
        return self._working[threading.get_ident()] > 0

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Waits for every turn to end, and lets none begin. The calling thread must not be in one."""
        try:
            with self._changed:
                self._pausing.add(threading.get_ident())
                self._changed.wait_for(lambda: not self._working)
            yield
        finally:
            with self._changed:
                self._pausing.discard(threading.get_ident())
                self._changed.notify_all()
