"""For Bedkeeper's own programs."""

import atexit
import gc
import os

GRPC_FORK_HANDLERS = "GRPC_ENABLE_FORK_SUPPORT"


def collect_garbage_less_often() -> None:
    """At the default threshold, a third of a start goes into scanning the modules that are being imported."""
    gc.set_threshold(50_000)
    # The last collection, of a process that is ending anyway, would take a fifth of a short command's time.
    atexit.register(gc.freeze)


def turn_off_grpc_fork_handlers() -> None:
    """For a program that forks only to run other programs, some of which the handlers would crash."""
    os.environ.setdefault(GRPC_FORK_HANDLERS, "0")


def ignore_opentelemetry_plugins() -> None:
    """Servers have their own provider, and use W3C headers. Libraries fail to import if these name a missing one."""
    for name in ("OTEL_PROPAGATORS", "OTEL_PYTHON_TRACER_PROVIDER", "OTEL_PYTHON_METER_PROVIDER"):
        os.environ.pop(name, None)
