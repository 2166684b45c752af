"""One lock for each device, for the threads that share a lease."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class DeviceLocks:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._locks: dict[str, threading.RLock] = defaultdict(threading.RLock)
        # By thread id.
        self._working: Counter[int] = Counter()
        self._pausing: set[int] = set()

    @contextmanager
    def lock(self, device: str) -> Iterator[None]:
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

    def is_held_by_this_thread(self) -> bool:
        return self._working[threading.get_ident()] > 0

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Wait until no device is locked, and block new locks. The calling thread must not hold one."""
        try:
            with self._changed:
                self._pausing.add(threading.get_ident())
                self._changed.wait_for(lambda: not self._working)
            yield
        finally:
            with self._changed:
                self._pausing.discard(threading.get_ident())
                self._changed.notify_all()
