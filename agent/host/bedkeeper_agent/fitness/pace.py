"""When each unit is checked unasked, and how often a device must pass before it is believed. Times are in seconds."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta

_RETRY_PAUSE = timedelta(seconds=3)
_FIRST_RECHECK = timedelta(seconds=5)
_LONGEST_RECHECK = timedelta(minutes=5)
# A device that fails within this long of returning is flapping.
_SETTLES_AFTER = timedelta(minutes=15)
_MOST_PASSES = 15


class Schedule:
    def __init__(self, interval: timedelta) -> None:
        self._interval = interval.total_seconds()
        self.retry_pause = min(_RETRY_PAUSE, interval).total_seconds()
        self._first_recheck = min(_FIRST_RECHECK, interval).total_seconds()
        self._longest_recheck = min(_LONGEST_RECHECK, 5 * interval).total_seconds()
        self._next: dict[str, float] = {}
        # By unhealthy unit, the pause after its next check.
        self._pauses: dict[str, float] = {}

    def set_units(self, units: Collection[str], now: float) -> None:
        """New ones are spread over the second half of an interval."""
        self._next = {
            unit: self._next.get(unit, now + self._interval * (1 + index / len(units)) / 2)
            for index, unit in enumerate(units)
        }

    def set_unhealthy(self, units: Collection[str], now: float) -> None:
        for unit in self._pauses.keys() - units:
            del self._pauses[unit]
            self._set(unit, now + self._interval)
        for unit in set(units) - self._pauses.keys():
            self.recheck_soon(unit, now)

    def recheck_soon(self, unit: str, now: float) -> None:
        self._pauses[unit] = min(2 * self._first_recheck, self._longest_recheck)
        self._set(unit, now + self._first_recheck)

    def recheck_late(self, unit: str, now: float) -> None:
        self._pauses[unit] = self._longest_recheck
        self._set(unit, now + self._longest_recheck)

    def note_check(self, unit: str, now: float) -> None:
        self._set(unit, now + self._pauses.get(unit, self._interval))
        if unit in self._pauses:
            self._pauses[unit] = min(2 * self._pauses[unit], self._longest_recheck)

    def take_due(self, now: float, busy: Collection[str]) -> list[str]:
        """At most one unhealthy unit and one other, so that neither kind can starve the other."""
        due = [unit for unit, at in self._next.items() if at <= now and unit not in busy]
        kinds = [each for each in due if each in self._pauses], [each for each in due if each not in self._pauses]
        taken = [min(kind, key=self._next.__getitem__) for kind in kinds if kind]
        for unit in taken:  # For when the hub refuses the claim.
            self._set(unit, now + (self._first_recheck if unit in self._pauses else self._interval))
        return taken

    def _set(self, unit: str, at: float) -> None:
        if unit in self._next:
            self._next[unit] = at


@dataclass
class CheckRecord:
    """One device's recent checks."""

    # Empty while it counts as healthy.
    problem: str = ""
    passes: int = 0
    _passes_needed: int = 1
    _returned_at: float | None = None

    def judge(self, problem: str, now: float) -> str:
        """Takes what a check found, and gives why the device counts as unhealthy. Empty if it does not."""
        if problem:
            if not self.problem:
                is_flapping = self._returned_at is not None and now < self._returned_at + _SETTLES_AFTER.total_seconds()
                self._passes_needed = min(self._passes_needed + 2, _MOST_PASSES) if is_flapping else 1
            self.problem, self.passes = problem, 0
        elif self.problem:
            self.passes += 1
            if self.passes >= self._passes_needed:
                self.problem, self.passes, self._returned_at = "", 0, now
        if self.problem and self._passes_needed > 1:
            return f"{self.problem} It keeps failing, so it must pass {self._passes_needed} checks in a row."
        return self.problem
