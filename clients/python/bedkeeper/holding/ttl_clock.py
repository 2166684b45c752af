"""The clock that a holder counts its TTL on."""

import time


def uptime() -> float:
    """Seconds that never go back, the same in every process. Unlike `time.monotonic`, they count a laptop's sleep."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
