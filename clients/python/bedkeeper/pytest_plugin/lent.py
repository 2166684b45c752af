"""Whether a bed that was booked for the whole session meets what a test asks for."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NoReturn

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.bookings import Booking
from bedkeeper.client import Client
from bedkeeper.errors import NoMatchingBed, NotAvailableToYou
from bedkeeper.keys import fold
from bedkeeper.needs import BookingOptions, NeedOptions, require_known
from bedkeeper.pytest_plugin.markers import Wish
from bedkeeper.turns import Turns

_EVERY_BED = 20_000
_TURNS = Turns()


class JobBed(Booking):
    """The bed of a job on a gateway. The job's pin keeps it from everyone else, so there is nothing to ask."""

    def checkpoint(self, **_: object) -> None:
        pass

    def fence(self) -> None:
        pass

    def device(self, name: str) -> AbstractContextManager[None]:
        return _TURNS.take(fold(name))

    def instrument(self, name: str) -> NoReturn:
        raise NotAvailableToYou(f"A job has no token, so it cannot reach {name}. Run this test with `bedkeeper exec`.")


def require_fit(booking: Booking, wish: Wish, lab: Client | None) -> None:
    """With no `lab`, types and builds cannot be judged: only the manifest knows their other names."""
    require_known(wish.options, BookingOptions.__optional_keys__ | {"ttl", "preempt", "on_lost"})
    if lacks := "; ".join(_lacks(booking, wish, lab)):
        raise NoMatchingBed(f"This session runs on {booking.bed}, which {lacks}. Book what the test's marker asks for.")


def _lacks(booking: Booking, wish: Wish, lab: Client | None) -> Iterator[str]:
    if wish.name and fold(wish.name) != fold(booking.bed):
        yield f"is not {wish.name}"
    addresses = wish.options.get("addresses") or 0
    if (wanted := sum(addresses.values()) if isinstance(addresses, Mapping) else addresses) > len(booking.addresses):
        yield f"has {len(booking.addresses)} addresses booked, not {wanted}"
    need = {name: value for name, value in wish.options.items() if name in NeedOptions.__optional_keys__}
    if lab is None or not need:
        return
    row = next((row for row in lab.search(limit=_EVERY_BED, **need) if row.bed == booking.bed), None)
    if row is None:
        yield "lacks the devices or labels"
        return
    allowed = {
        api.BUILD_VERDICT_NO_RECORD: wish.name or wish.options.get("allow_no_record"),
        api.BUILD_VERDICT_NEEDS_UPGRADE: False,
    }
    if not (allowed.get(row.build.verdict, True) or wish.options.get("allow_upgrade")):
        yield f"carries {', '.join(row.build.builds) or 'no build on record'}, not {need['build']}"
    needed = Counter(device.type for device in booking.facts.devices if device.name in row.devices)
    if need.get("need") and (missing := needed - Counter(device.type for device in booking.devices)):
        yield f"was booked without {', '.join(missing)}"
