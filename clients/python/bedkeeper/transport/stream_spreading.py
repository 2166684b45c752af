"""Spreads a client's streams over channels, so that waits never keep a heartbeat or a release from being sent.

A proxy limits the calls that one connection has open, and gRPC holds back any more until one ends.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakSet

# HTTP/2 recommends a limit of at least 100. The rest is for unary calls, which share the first channel.
_STREAMS_PER_CHANNEL = 64


class StreamSpreader:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[str, WeakSet[Any]] = defaultdict(WeakSet)

    def start(self, key: str, start_on: Callable[[str], Any]) -> Any:
        """Gives `start_on` the key of the first channel with room: `key` itself, or one that is made from it."""
        with self._lock:
            keys = (f"{key} #{number}" if number else key for number in count())
            roomy = next(each for each in keys if self._count_open(each) < _STREAMS_PER_CHANNEL)
            self._calls[roomy].add(call := start_on(roomy))
            return call

    def _count_open(self, key: str) -> int:
        return sum(call.is_active() for call in self._calls[key])
