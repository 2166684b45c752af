"""Finds each test its bed: a lease of its own, that of an enclosing `exec`, or the one that a job runs under."""

from __future__ import annotations

import fcntl
import os
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest

from bedkeeper.api.leases.v1.lease_pb2 import Waiter
from bedkeeper.bookings import Booking
from bedkeeper.client import Client
from bedkeeper.contexts import login_agents, login_exports, read_context
from bedkeeper.errors import BedkeeperError, LeaseLost, Unavailable, UnderMaintenance
from bedkeeper.holding.held_bed import HeldBed
from bedkeeper.holding.held_lease import OnLost
from bedkeeper.pytest_plugin.interrupt_on_loss import Interrupter
from bedkeeper.pytest_plugin.markers import BedRequest, bed_request_of
from bedkeeper.pytest_plugin.session_bed import JobBed, require_fit
from bedkeeper.resources.options import DurationLike, timedelta_of

_MAINTENANCE_PAUSE = timedelta(seconds=2)


class BedProvider:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._context = Path(path) if (path := os.getenv("BEDKEEPER_CONTEXT")) else None
        self._held: HeldBed | None = None
        self._met_requests: list[BedRequest] = []
        self._checked_facts: object = None
        self._test: pytest.Item | None = None
        self._context_lock = ExitStack()
        self._logins = ExitStack()
        self._closing = ExitStack()
        self.interrupter = Interrupter()

    def begin(self, test: pytest.Item) -> Booking:
        bed_request = bed_request_of(test)
        bed = self._own_bed(bed_request) if self._context is None else self._session_bed(self._context)
        if self._held:
            self._held.checkpoint()
            self._verify(self._held)
        if self._context is not None:
            self._require_fit(bed, bed_request)
        elif login_agents(bed):
            self._export_logins(bed, test)
        self._test = test
        self.guard(test)
        return bed

    def guard(self, test: pytest.Item) -> None:
        """Until the interrupter is disarmed, a loss stops the test. It does not start on a bed that is lost."""
        if self._test is test and self._held:
            self.interrupter.arm()
            if lost := self._held.lost:
                self.interrupter.disarm()
                pytest.fail(_loss_message(lost), pytrace=False)

    def loss_during(self, test: pytest.Item) -> str:
        if self._test is test and self._held:
            try:
                self._verify(self._held)
            except BedkeeperError as error:
                self._test = None  # Reported once.
                return _loss_message(error)
        return ""

    def end(self, test: pytest.Item, following: pytest.Item | None) -> str:
        """After all of a test's teardown. Gives a loss that has not been reported yet."""
        is_clean = self._test is test
        with self._context_lock, self._logins:
            failure = self.loss_during(test)
            if self._held and self._context is None and not (is_clean and not failure and self._keeps_for(following)):
                held, self._held = self._held, None
                try:
                    held.release()
                except BedkeeperError as error:
                    failure = failure or (_loss_message(error) if is_clean else "")
        self._test = None
        return failure

    def close(self) -> None:
        """After the session's last teardown, also on Ctrl-C."""
        self._context_lock.close()
        self._logins.close()
        self._closing.close()

    @cached_property
    def _lab(self) -> Client:
        return self._closing.enter_context(Client())

    def _export_logins(self, bed: Booking, test: pytest.Item) -> None:
        """Until the test ends."""
        folder = Path(self._logins.enter_context(tempfile.TemporaryDirectory(prefix="bedkeeper-")))
        patch = self._logins.enter_context(pytest.MonkeyPatch.context())
        for name, value in login_exports(bed, folder, partial(test.add_report_section, "setup", "logins")).items():
            patch.setenv(name, value)

    def _keeps_for(self, following: pytest.Item | None) -> bool:
        # An xdist worker may sit idle before its next test, while the others wait for the bed.
        if following is None or hasattr(self._config, "workerinput"):
            return False
        return "bed" in getattr(following, "fixturenames", ()) and bed_request_of(following) in self._met_requests

    def _own_bed(self, bed_request: BedRequest) -> HeldBed:
        if self._held is None:
            options: dict[str, Any] = {"on_wait": self._print_position, "note": "pytest", **bed_request.options}
            options["on_lost"] = partial(self._on_lost, options.get("on_lost"))
            self._held = self._hold(
                bed_request.name, options.pop("wait", self._config.getoption("--bed-wait")), options
            )
            self._met_requests = [bed_request]
        return self._held

    def _hold(self, name: str | None, wait: DurationLike | None, options: dict[str, Any]) -> HeldBed:
        deadline = time.monotonic() + timedelta_of(wait or timedelta()).total_seconds()
        while True:
            try:
                return self._lab.hold(name, wait=wait, **options)
            except UnderMaintenance:
                # The lab refuses at once, but a suite would rather wait than fail every test that is left.
                wait = timedelta(seconds=deadline - time.monotonic()) - _MAINTENANCE_PAUSE
                if wait <= timedelta():
                    raise
                time.sleep(_MAINTENANCE_PAUSE.total_seconds())

    def _session_bed(self, path: Path) -> Booking:
        booking = read_context(path)
        # xdist workers share the one bed, so one runs at a time. No test is running when one of them yields.
        fcntl.flock(file := self._context_lock.enter_context(path.open("rb")), fcntl.LOCK_EX)
        # Closing it is not enough, if the test has forked a child that lives on.
        self._context_lock.callback(fcntl.flock, file, fcntl.LOCK_UN)
        if not os.getenv("BEDKEEPER_LEASE"):
            return JobBed(booking.run, booking.lease, booking.parameters, booking.build_names)
        self._held = self._held or self._lab.borrow(booking, on_lost=self.interrupter.interrupt)
        return self._held

    def _require_fit(self, bed: Booking, bed_request: BedRequest) -> None:
        # The lease gets new facts when it resumes after maintenance, which may have changed the build.
        if self._held and self._held.granted is not self._checked_facts:
            self._checked_facts, self._met_requests = self._held.granted, []
        if bed_request not in self._met_requests:
            require_fit(bed, bed_request, self._lab if self._held else None)
            self._met_requests.append(bed_request)

    def _on_lost(self, of_marker: OnLost | None, loss: LeaseLost) -> None:
        self.interrupter.interrupt(loss)
        if of_marker:
            of_marker(loss)

    def _verify(self, held: HeldBed) -> None:
        try:
            held.fence()
        except Unavailable:
            # An outage that the TTL covers fails no test. The release then proves that the lease lasted.
            if held.held_until is None or held.lost:
                raise

    def _print_position(self, waiter: Waiter) -> None:
        reporter, capture = map(self._config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if reporter and capture:
            with capture.global_and_fixture_disabled():
                reporter.write_line(
                    f"bedkeeper: waiting, number {waiter.position} in line: {ascii(waiter.reason)[1:-1]}"
                )


def _loss_message(error: BedkeeperError) -> str:
    what = "was lost" if isinstance(error, LeaseLost) else "may have been lost"
    return f"The bed {what}, so this result proves nothing. {error.reason}: {error.message}"
