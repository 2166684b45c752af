"""For Bedkeeper's own programs."""

import atexit
import gc


def collect_garbage_less_often() -> None:
    """At the default threshold, a third of a start goes into scanning the modules that are being imported."""
    gc.set_threshold(50_000)
    # The last collection, of a process that is ending anyway, would take a fifth of a short command's time.
    atexit.register(gc.freeze)
