"""Runs one service in this process."""

import os
import sys
import threading
from importlib import import_module

# Set by the launcher, whose end of standard input the kernel closes however the launcher ends.
EXIT_WITH_STDIN = "BEDKEEPER_EXIT_WITH_STDIN"
BOARD = "board"


def exit_with_launcher() -> None:
    if os.getenv(EXIT_WITH_STDIN):
        threading.Thread(target=_exit_at_end_of_input, daemon=True).start()


def serve_service(service: str) -> None:
    package = "web" if service == BOARD else service.replace("-", "_")
    import_module(f"bedkeeper_{package}.main").main()


def _exit_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    # At once: a service is safe to kill, and the next launcher needs its port.
    os._exit(1)
