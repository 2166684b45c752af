"""How beds stand against a need, given who holds what."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import TypeAlias

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, Closure, KeyState
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.key_states import is_cleaning, is_free, is_taken, is_unhealthy
from bedkeeper.contract.keys import LAB, SHARED, fold
from bedkeeper.contract.labels import label_texts
from bedkeeper.contract.pins import owner_of
from bedkeeper_common.digests import without
from bedkeeper_inventory import matching
from bedkeeper_inventory.health import health_of
from bedkeeper_inventory.manifest.model import Bed, Manifest
from bedkeeper_inventory.matching import Candidate, Mismatch, Option
from bedkeeper_inventory.needs import WHOLE_BED, Requirement

# Keys that are in the same state may share one message, whose `key` is then any of them.
LeaseView: TypeAlias = Mapping[str, KeyState]

_AVAILABILITY = {
    api.AVAILABILITY_FREE_IN_RECORDS: "free in the records",
    api.AVAILABILITY_HELD: "held",
    api.AVAILABILITY_UNDER_MAINTENANCE: "under maintenance",
    api.AVAILABILITY_FROZEN: "frozen",
    api.AVAILABILITY_PINNED: "pinned: a service may still be acting on it",
    api.AVAILABILITY_EARMARKED: "earmarked for a waiter",
    api.AVAILABILITY_WITHHELD: "not held",
    api.AVAILABILITY_CLEANING: "being cleaned",
    api.AVAILABILITY_UNHEALTHY: "unhealthy",
}


def lease_view(states: Iterable[KeyState], closure: Closure, manifest: Manifest) -> LeaseView:
    """In a closed lab, each device that has no state of its own shows the closure."""
    closed = manifest.device_keys.difference(closure.reopened_keys) if closure.HasField("freeze") else ()
    view = {key: KeyState(key=key, freezes=[closure.freeze]) for key in closed}
    return view | {key: state for state in states for key in (state.key, *state.same_keys)}


@dataclass(frozen=True, slots=True)
class RankedBed:
    candidate: Candidate
    chosen: list[Option]
    obstacles: list[KeyState]


def ranked(
    matched: Sequence[Candidate | Mismatch], view: LeaseView, by_name: Callable[[str], Sequence[str]] = fold
) -> list[RankedBed]:
    """Best first, and equals by name. Raises if no bed could ever meet the need."""
    ranked_beds = [_ranked_bed(each, view) for each in matched if isinstance(each, Candidate)]
    if not ranked_beds:
        raise matching.no_matching_bed([each for each in matched if isinstance(each, Mismatch)])
    return sorted(
        ranked_beds,
        key=lambda s: (
            bool(s.candidate.withheld),
            _rank(s.chosen, s.obstacles, is_in_doubt=s.candidate.bed.is_in_doubt),
            s.candidate.spare_devices,
            by_name(s.candidate.bed.name),
        ),
    )


def whole_bed_row(bed: Bed, view: LeaseView) -> api.BedMatch:
    return row_for(bed, WHOLE_BED, view)


def row_for(bed: Bed, requirement: Requirement, view: LeaseView) -> api.BedMatch:
    matched = matching.match(bed, requirement)
    candidate = matched if isinstance(matched, Candidate) else Candidate(bed, ())
    return row(_ranked_bed(candidate, view), view)


def row(ranked_bed: RankedBed, view: LeaseView) -> api.BedMatch:
    bed, obstacles, withheld = ranked_bed.candidate.bed, ranked_bed.obstacles, ranked_bed.candidate.withheld
    verdict = matching.verdict_of(ranked_bed.chosen)
    own = [view[key].condition for key in _own_keys(bed) if key in view]
    shared = [
        view[key].condition for o in ranked_bed.chosen for key in o.keys if key.startswith(SHARED) and key in view
    ]
    match = api.BedMatch(
        bed=bed.name,
        build=matching.judgement(ranked_bed.chosen) if verdict else matching.builds_of(bed.devices, verdict),
        availability=api.AVAILABILITY_WITHHELD if withheld and not obstacles else _availability(obstacles),
        holders=list(dict.fromkeys(state.holder for state in obstacles if state.holder)),
        devices=[option.device.name for option in ranked_bed.chosen],
        spare_devices=ranked_bed.candidate.spare_devices,
        labels=label_texts(bed.labels),
        health=health_of(bed, own, shared),
    )
    for name, key in _unhealthy_shared(bed, view):
        match.health.unhealthy_shared_devices[name] = view[key].condition.reason
    if match.availability == api.AVAILABILITY_CLEANING:
        began = (state.condition.cleaning_since for state in obstacles if is_cleaning(state))
        match.cleaning_since.CopyFrom(min(began, key=lambda each: each.ToMicroseconds()))
    if obstacles and _free_at(obstacles) < inf:
        match.free_at.CopyFrom(max(obstacles, key=_free_time).free_at)
    reasons = [_build_reason(ranked_bed, match.build), _lease_reason(obstacles, match), _health_reason(match), withheld]
    match.reason = "; ".join(filter(None, reasons))
    return match


def states_read(ranked_beds: Sequence[RankedBed], view: LeaseView) -> list[KeyState]:
    options = (
        option for ranked_bed in ranked_beds for choice in ranked_bed.candidate.choices for option in choice.options
    )
    read = {key for option in options for key in option.keys if key in view}
    own = (key for ranked_bed in ranked_beds for key in _own_keys(ranked_bed.candidate.bed))
    read.update(key for key in own if key in view and view[key].HasField("condition"))
    read.update(key for each in ranked_beds for _, key in _unhealthy_shared(each.candidate.bed, view))
    return [_state_of(key, view) for key in sorted(read)]


def _unhealthy_shared(bed: Bed, view: LeaseView) -> list[tuple[str, str]]:
    """Each device's name and key."""
    shared = ((device.name, key) for device in bed.devices if device.key_prefix == SHARED for key in device.keys)
    return [(name, key) for name, key in shared if key in view and is_unhealthy(view[key])]


def _own_keys(bed: Bed) -> list[str]:
    return [key for device in bed.devices if device.key_prefix != SHARED for key in device.keys]


def _state_of(key: str, view: LeaseView) -> KeyState:
    state = without(view[key], "same_keys")
    state.key = key
    return state


def _ranked_bed(candidate: Candidate, view: LeaseView) -> RankedBed:
    def obstacles(options: Iterable[Option]) -> list[KeyState]:
        states = (view[key] for option in options for key in option.keys if key in view)
        return [state for state in {id(state): state for state in states}.values() if not is_free(state)]

    chosen: list[Option] = []
    for choice in candidate.choices:
        has_choice = choice.count < len(choice.options)
        options = sorted(choice.options, key=lambda o: _rank([o], obstacles([o]))) if has_choice else choice.options
        chosen += options[: choice.count]
    return RankedBed(candidate, chosen, obstacles(chosen))


def _rank(
    chosen: list[Option], obstacles: list[KeyState], *, is_in_doubt: bool = False
) -> tuple[bool, bool, int, float]:
    availability = _availability(obstacles)
    out_of_use = availability in (api.AVAILABILITY_UNDER_MAINTENANCE, api.AVAILABILITY_FROZEN)
    # Cleaning promises no time, but usually ends before any lease does.
    free_at = 0 if availability == api.AVAILABILITY_CLEANING else _free_at(obstacles)
    return out_of_use or any(map(is_unhealthy, obstacles)), is_in_doubt, matching.verdict_of(chosen), free_at


def _availability(obstacles: list[KeyState]) -> api.Availability.ValueType:
    if not obstacles:
        return api.AVAILABILITY_FREE_IN_RECORDS
    if any(state.freezes for state in obstacles):
        return api.AVAILABILITY_FROZEN
    if any(state.purpose == PURPOSE_MAINTENANCE for state in obstacles):
        return api.AVAILABILITY_UNDER_MAINTENANCE
    if any(state.lease_id for state in obstacles):
        return api.AVAILABILITY_HELD
    if any(state.pins for state in obstacles):
        return api.AVAILABILITY_PINNED
    if any(map(is_unhealthy, obstacles)):
        return api.AVAILABILITY_UNHEALTHY
    return api.AVAILABILITY_CLEANING if any(map(is_cleaning, obstacles)) else api.AVAILABILITY_EARMARKED


def _free_at(obstacles: list[KeyState]) -> float:
    """A key that is only earmarked counts where nothing else is in the way, and then promises no time."""
    firm = list(filter(is_taken, obstacles)) or obstacles
    return max((_free_time(s) if s.HasField("free_at") and not is_unhealthy(s) else inf for s in firm), default=-inf)


def _free_time(state: KeyState) -> int:
    """In microseconds. Timestamp's own conversion takes several times as long."""
    return state.free_at.seconds * 1_000_000 + state.free_at.nanos // 1000


def _build_reason(ranked_bed: RankedBed, build: api.BuildJudgement) -> str:
    builds = ", ".join(build.builds)
    if build.verdict == api.BUILD_VERDICT_MATCH:
        bases = ", ".join(dict.fromkeys(o.device.base for o in ranked_bed.chosen if o.verdict and o.device.base))
        return f"match: {builds} ({matching.describe_source(build)}{f', base {bases}' if bases else ''})"
    if unknown := matching.unknown_on(ranked_bed.chosen):
        return f"the build on {unknown} is unknown"
    if build.verdict == api.BUILD_VERDICT_NEEDS_UPGRADE:
        return f"needs upgrade from {builds} ({matching.describe_source(build)})"
    unrecorded = [o.device.name for o in ranked_bed.chosen if o.verdict == api.BUILD_VERDICT_NO_RECORD]
    return f"no record of the build on {', '.join(unrecorded)}" if unrecorded else ""


def _health_reason(match: api.BedMatch) -> str:
    if not match.health.reason or match.availability == api.AVAILABILITY_UNHEALTHY:
        return ""
    return f"{word_for(api.HealthState, match.health.state)}: {match.health.reason}"


def _lease_reason(obstacles: list[KeyState], match: api.BedMatch) -> str:
    state = _AVAILABILITY[match.availability]
    if match.availability == api.AVAILABILITY_FROZEN:
        reasons = dict.fromkeys(freeze.reason for obstacle in obstacles for freeze in obstacle.freezes)
        is_closed = any(freeze.freeze_id == LAB for obstacle in obstacles for freeze in obstacle.freezes)
        return f"{state}: {', '.join(reasons)}. Once that is settled, {'reopen' if is_closed else 'thaw'} it"
    if match.availability == api.AVAILABILITY_UNHEALTHY:
        return f"{state}: {match.health.reason}"
    stopping = [pin for obstacle in obstacles for pin in obstacle.pins if pin.HasField("stop_by")]
    if match.availability == api.AVAILABILITY_PINNED and stopping:
        return f"pinned: the process of {stopping[0].holder or 'another user'} may still be running on it"
    lab_hosts = [pin for obstacle in obstacles for pin in obstacle.pins if pin.lab_host]
    if match.availability == api.AVAILABILITY_PINNED and lab_hosts:
        return f"pinned by {owner_of(lab_hosts[0])}, which may still be acting on it"
    return f"{state} by {', '.join(match.holders)}" if match.holders else state
