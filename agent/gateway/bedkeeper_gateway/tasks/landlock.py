"""Linux's Landlock, by which a process gives up its access to all but some paths. See landlock(7)."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

# The first that keeps signals inside. It came with Linux 6.12.
OLDEST_ABI = 6
# The first that closes the Unix sockets outside, such as PostgreSQL's and systemd's, which trust the caller's user.
ABI_WITH_SOCKETS = 9

# From <linux/landlock.h>, <linux/prctl.h> and <linux/capability.h>.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION, _PATH_BENEATH = 1, 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1 << 0, 1 << 1
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522

_READ = _EXECUTE | _READ_FILE | _READ_DIR | _RESOLVE_UNIX
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX

_libc = ctypes.CDLL(None, use_errno=True)


def abi() -> int:
    """0 where the kernel has no Landlock, or has it turned off."""
    try:
        return _syscall(_CREATE_RULESET, None, 0, _GET_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def restrict_self(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """For good, and with all that this process starts. It also keeps them from tracing or signalling any other."""
    everything = (_RESOLVE_UNIX - 1) | (_RESOLVE_UNIX if abi() >= ABI_WITH_SOCKETS else 0)
    handled = struct.pack("=QQQ", everything, 0, _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS)
    ruleset = _syscall(_CREATE_RULESET, handled, len(handled), 0)
    for paths, rights in ((readable, everything & _READ), (writable, everything)):
        for path in paths:
            _allow(ruleset, path, rights)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    # With root's capabilities a job could load a kernel module, or make a node for the disk in its own folder.
    no_capabilities = bytes(24)
    _checked(_libc.capset(struct.pack("=Ii", _CAPABILITY_VERSION_3, 0), no_capabilities))
    _syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        opened = os.open(path, os.O_PATH)
    except (FileNotFoundError, PermissionError):  # Then there is nothing to allow.
        return
    rule = struct.pack("=Qi", rights if path.is_dir() else rights & _OF_A_FILE, opened)
    _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    os.close(opened)


def _syscall(*arguments: int | bytes | None) -> int:
    return _checked(_libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
