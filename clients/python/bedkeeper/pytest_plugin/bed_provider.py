"""Finds each test its bed: a lease of its own, that of an enclosing `exec`, or the one that a job runs under."""

from __future__ import annotations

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
from bedkeeper.bed_fit import MARKER_OPTIONS, BedRequest, shortfalls
from bedkeeper.bookings import Booking
from bedkeeper.client import Client
from bedkeeper.contexts import login_agents, login_exports, read_context
from bedkeeper.contract.keys import fold
from bedkeeper.contract.times import format_time
from bedkeeper.errors import BedkeeperError, FencingStale, LeaseLost, NoMatchingBed, Unavailable, UnderMaintenance
from bedkeeper.holding.held_bed import HeldBed
from bedkeeper.holding.held_lease import OnLost
from bedkeeper.pytest_plugin import shared_scope_of
from bedkeeper.pytest_plugin.context_lock import lock_context
from bedkeeper.pytest_plugin.interrupt_on_loss import Interrupter
from bedkeeper.pytest_plugin.job_bed import JobBed
from bedkeeper.pytest_plugin.markers import bed_request_of, shared_request_of
from bedkeeper.resources.options import DurationLike, require_known, timedelta_of

_MAINTENANCE_PAUSE = timedelta(seconds=2)


class BedProvider:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._context = Path(path) if (path := os.getenv("BEDKEEPER_CONTEXT")) else None
        self._held: HeldBed | None = None
        # What `_held` was asked for by, if it is a lease for one test at a time.
        self._own_request: BedRequest | None = None
        # The lease that was taken for the fixtures that outlast a test, and how many of those are set up.
        self._shared: HeldBed | None = None
        self._shares = 0
        self._shared_logins = ExitStack()
        self._bed: Booking | None = None
        self._met_requests: list[BedRequest] = []
        self._checked_facts: object = None
        self._test: pytest.Item | None = None
        self._context_lock = ExitStack()
        self._logins = ExitStack()
        self._closing = ExitStack()
        self.interrupter = Interrupter()

    def begin(self, test: pytest.Item) -> Booking:
        bed_request = bed_request_of(test)
        bed = self._own_bed(test, bed_request) if self._context is None else self._enclosing_bed(self._context)
        if self._held:
            self._between_tests(self._held)
        if self._context is not None or bed is self._shared:
            if lacks := self._shortfalls(bed, bed_request):
                whose = "This session runs on" if self._context else "This test shares"
                raise NoMatchingBed(
                    f"{whose} {bed.bed}, which {'; '.join(lacks)}. Book what the test's marker asks for."
                )
        elif login_agents(bed):
            self._export_logins(bed, test, self._logins)
        self._test, self._bed = test, bed
        self.guard(test)
        return bed

    def share(self) -> Booking | None:
        """Keeps the running test's bed until `unshare`, across tests. None if the test has not asked for that."""
        if self._test is None or not shared_scope_of(self._test):
            return None
        self._shares += 1
        return self._bed

    def unshare(self) -> None:
        self._shares -= 1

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
        with ExitStack() as ending:
            # Another xdist worker must not get at a bed that a fixture of this one has prepared.
            if not self._shares:
                ending.enter_context(self._context_lock)
                ending.enter_context(self._shared_logins)
            ending.enter_context(self._logins)
            failure = self.loss_during(test)
            for held in self._leases_to_release(following if is_clean and not failure else None):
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
        self._shared_logins.close()
        self._closing.close()

    @cached_property
    def _lab(self) -> Client:
        return self._closing.enter_context(Client())

    def _export_logins(self, bed: Booking, test: pytest.Item, until: ExitStack) -> None:
        folder = Path(until.enter_context(tempfile.TemporaryDirectory(prefix="bedkeeper-")))
        patch = until.enter_context(pytest.MonkeyPatch.context())
        for name, value in login_exports(bed, folder, partial(test.add_report_section, "setup", "logins")).items():
            patch.setenv(name, value)

    def _leases_to_release(self, following: pytest.Item | None) -> list[HeldBed]:
        if self._context is not None:
            return []
        done = []
        if self._held is self._shared:
            self._held = None
        elif self._held and not self._keeps_for(following):
            done, self._held = [self._held], None
        if self._shared and not self._shares:
            done, self._shared = [*done, self._shared], None
        return done

    def _between_tests(self, held: HeldBed) -> None:
        if not self._shares or (self._context is None and held is not self._shared):
            held.checkpoint()
        elif held.has_yielded:  # No checkpoint is made here, since maintenance could undo what a fixture has prepared.
            raise FencingStale(f"{held.bed} was yielded to maintenance, which may have undone what a fixture prepared.")
        self._verify(held)

    def _keeps_for(self, following: pytest.Item | None) -> bool:
        # An xdist worker may sit idle before its next test, while the others wait for the bed.
        if following is None or hasattr(self._config, "workerinput") or shared_scope_of(following):
            return False
        return "bed" in getattr(following, "fixturenames", ()) and bed_request_of(following) == self._own_request

    def _own_bed(self, test: pytest.Item, bed_request: BedRequest) -> HeldBed:
        if shared_scope_of(test) and self._shared is None:
            self._shared = self._lease_for(shared_request_of(test))
            if login_agents(self._shared):
                self._export_logins(self._shared, test, self._shared_logins)
        if self._shared and not self._held and self._must_share(self._shared, test, bed_request):
            self._held = self._shared
        if self._held is None:
            self._held, self._own_request = self._lease_for(bed_request), bed_request
        return self._held

    def _must_share(self, shared: HeldBed, test: pytest.Item, bed_request: BedRequest) -> bool:
        """Also a test that asks only for `bed`, if it could otherwise wait for its own session."""
        is_named = fold(bed_request.name or "") == fold(shared.bed)
        return bool(shared_scope_of(test)) or is_named or not self._shortfalls(shared, bed_request)

    def _lease_for(self, bed_request: BedRequest) -> HeldBed:
        require_known(bed_request.options, MARKER_OPTIONS)
        options: dict[str, Any] = {"on_wait": self._print_position, "note": "pytest", **bed_request.options}
        options["on_lost"] = partial(self._on_lost, options.get("on_lost"))
        return self._hold(bed_request.name, options.pop("wait", self._config.getoption("--bed-wait")), options)

    def _hold(self, name: str | None, wait: DurationLike | None, options: dict[str, Any]) -> HeldBed:
        deadline = time.monotonic() + timedelta_of(wait or timedelta()).total_seconds()
        while True:
            try:
                held = self._lab.hold(name, wait=wait, **options)
            except UnderMaintenance:
                # The lab refuses at once, but a suite would rather wait than fail every test that is left.
                wait = timedelta(seconds=deadline - time.monotonic()) - _MAINTENANCE_PAUSE
                if wait <= timedelta():
                    raise
                time.sleep(_MAINTENANCE_PAUSE.total_seconds())
            else:
                if held.must_end_by:
                    self._print(f"{held.bed} is reserved, so its tests must end by {format_time(held.must_end_by)}")
                return held

    def _enclosing_bed(self, path: Path) -> Booking:
        booking = read_context(path)
        # xdist workers share the one bed, so one runs at a time. No test is running when one of them yields.
        if not self._shares:
            self._context_lock.enter_context(lock_context(path))
        if not os.getenv("BEDKEEPER_LEASE"):
            return JobBed(booking.run, booking.lease, booking.parameters, booking.build_names)
        self._held = self._held or self._lab.borrow(booking, on_lost=self.interrupter.interrupt)
        return self._held

    def _shortfalls(self, bed: Booking, bed_request: BedRequest) -> list[str]:
        # The lease gets new facts when it resumes after maintenance, which may have changed the build.
        is_leased = isinstance(bed, HeldBed)
        if is_leased and bed.granted is not self._checked_facts:
            self._checked_facts, self._met_requests = bed.granted, []
        if bed_request in self._met_requests:
            return []
        if not (lacks := shortfalls(bed, bed_request, self._lab if is_leased else None)):
            self._met_requests.append(bed_request)
        return lacks

    def _on_lost(self, of_marker: OnLost | None, loss: LeaseLost) -> None:
        # While the session keeps a shared bed, a test may be running on another.
        if self._held is None or loss.metadata.get("lease_id", self._held.lease_id) == self._held.lease_id:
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
        self._print(f"waiting, number {waiter.position} in line: {waiter.reason}")

    def _print(self, line: str) -> None:
        reporter, capture = map(self._config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if reporter and capture:
            with capture.global_and_fixture_disabled():
                reporter.write_line(f"bedkeeper: {ascii(line)[1:-1]}")


def _loss_message(error: BedkeeperError) -> str:
    what = "was lost" if isinstance(error, LeaseLost) else "may have been lost"
    return f"The bed {what}, so this result proves nothing. {error.reason}: {error.message}"
