"""One lock for each device, for the threads or tasks that share a lease."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bedkeeper.transport.cancellation import current_caller, wait_for


class DeviceLocks:
    """A caller may lock a device again while it holds it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owners: dict[str, Hashable] = {}
        # By caller: the locks that it holds or waits for.
        self._working: Counter[Hashable] = Counter()
        self._pausing: set[Hashable] = set()

    @contextmanager
    def lock(self, device: str) -> Iterator[None]:
        me, is_outermost = current_caller(), False
        with self._changed:
            # Before the device's lock, or a caller that waits here could keep one that is working from finishing.
            wait_for(self._changed, lambda: self._working[me] or not self._pausing)
            self._working[me] += 1
        try:
            with self._changed:
                wait_for(self._changed, lambda: self._owners.get(device, me) == me)
                is_outermost, self._owners[device] = device not in self._owners, me
            yield
        finally:
            with self._changed:
                if is_outermost:
                    del self._owners[device]
                self._working -= Counter([me])
                self._changed.notify_all()

    def is_held_by_caller(self) -> bool:
        return self._working[current_caller()] > 0

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Wait until no device is locked, and block new locks. The caller must not hold one."""
        me = current_caller()
        try:
            with self._changed:
                self._pausing.add(me)
                wait_for(self._changed, lambda: not self._working)
            yield
        finally:
            with self._changed:
                self._pausing.discard(me)
                self._changed.notify_all()
