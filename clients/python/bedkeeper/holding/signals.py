"""The signals that this system has, by what they mean to a command."""

import signal
import sys

if sys.platform == "win32":
    # The console gives these to every process on it.
    KEYBOARD = (signal.SIGINT, signal.SIGBREAK)
    TERMINATING = (signal.SIGTERM, signal.SIGBREAK)
    USER_DEFINED: tuple[signal.Signals, ...] = ()
else:
    KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
    TERMINATING = (signal.SIGTERM, signal.SIGHUP)
    USER_DEFINED = (signal.SIGUSR1, signal.SIGUSR2)

FORWARDED = frozenset((*KEYBOARD, *TERMINATING, *USER_DEFINED))
