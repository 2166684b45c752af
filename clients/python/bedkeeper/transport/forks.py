"""Keeps a fork from harming either process.

A child gets its parent's sockets without gRPC's threads. Any use of them, even closing them, can hang the child and
break the parent's connection. So the child is refused at once, and leaves them as they are.
"""

from __future__ import annotations

import ctypes
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakSet

import grpc

from bedkeeper.errors import InvalidArgument
from bedkeeper.transport.program_setup import GRPC_FORK_HANDLERS

_Opened = TypeVar("_Opened")

_first_use = threading.Lock()
# The process that made the first channel.
_owner: int | None = None
_opened: WeakSet[object] = WeakSet()


def is_forked_child() -> bool:
    """Whether this process was forked from one that had connected by then."""
    return _owner not in (None, os.getpid())


def refuse_in_forked_child() -> None:
    if is_forked_child():
        raise InvalidArgument(
            "This process was forked from one that had connected to the lab, and gRPC does not survive a fork. "
            "Its parent's leases are not affected. Make the call in the parent, or start the child with "
            "multiprocessing.get_context('spawn') and give it a Client of its own."
        )


def open_grpc(make: Callable[[], _Opened]) -> _Opened:
    """Makes a channel or a streaming call, which no forked child will destroy."""
    global _owner
    refuse_in_forked_child()
    with _first_use:
        if is_first := _owner is None:
            _owner = os.getpid()
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_never_destroy_opened)
            opened = _start_grpc(make)
    if not is_first:
        opened = make()
    _opened.add(opened)
    return opened


def _start_grpc(make: Callable[[], _Opened]) -> _Opened:
    """gRPC reads its settings once, as it makes the first channel of the process.

    Its fork handlers start threads in every child, and these crash some of the children that `subprocess` forks. A
    program that uses gRPC itself may depend on the handlers. Any other must not get them from us.
    """
    if GRPC_FORK_HANDLERS in os.environ or _program_uses_grpc():
        return make()
    os.putenv(GRPC_FORK_HANDLERS, "0")
    try:
        return make()
    finally:
        os.unsetenv(GRPC_FORK_HANDLERS)


def _program_uses_grpc() -> bool:
    """Every generated stub has `import grpc`."""
    return any(
        inspect.getattr_static(module, "grpc", None) is grpc
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] not in ("bedkeeper", "grpc", "grpc_status")
    )


def _never_destroy_opened() -> None:
    # Their destructors wait for threads that are gone. Python runs them at exit, whatever variable holds them.
    for each in _opened:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
