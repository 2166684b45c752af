"""The clock that a holder counts its TTL on."""

import ctypes
import sys
import time

if sys.platform == "win32":
    _milliseconds = ctypes.WinDLL("kernel32").GetTickCount64
    _milliseconds.restype = ctypes.c_uint64


def uptime() -> float:
    """Seconds that never go back, the same in every process. Unlike `time.monotonic`, they count a laptop's sleep."""
    if sys.platform == "win32":
        return float(_milliseconds()) / 1000
    # On macOS, CLOCK_MONOTONIC is the one that runs on in sleep.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
