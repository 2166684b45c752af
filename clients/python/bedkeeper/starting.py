"""For Bedkeeper's own programs."""

import gc


def collect_garbage_less_often() -> None:
    """At the default threshold, a third of a start goes into scanning the modules that are being imported."""
    gc.set_threshold(50_000)
