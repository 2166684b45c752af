"""Checks a request for a lease, and the caller's right to make it."""

from dataclasses import replace
from datetime import timedelta
from functools import cache

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_MAINTENANCE
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper.contract.keys import LOCK
from bedkeeper.contract.limits import HIGHEST_PRIORITY
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.arguments import MAX_NOTE, checked_duration, checked_id, checked_text, required_reason
from bedkeeper_common.callers import Caller, not_available
from bedkeeper_common.digests import digest_of
from bedkeeper_leases import alternatives
from bedkeeper_leases.commands import Acquire
from bedkeeper_leases.terms import SHORTEST_TTL

_MAX_HOST = 255
_MAX_NAME = 128
_LONGEST_EXCESS = timedelta(days=366)


def acquire_command(request: AcquireLeaseRequest, caller: Caller, confirm_within: timedelta) -> Acquire:
    if caller.service is None and (request.run_id or request.alternatives_digest):
        raise not_available()
    if request.reservation_id and not request.run_id:
        raise InvalidArgument("The hub starts a reservation by itself. Leave reservation_id out.")
    tenure = request.tenure
    term, purpose, policy = _names_of(tenure.term, tenure.purpose, tenure.policy)
    _require_rights(tenure, caller)
    command = Acquire(
        keys=_keys(request, caller) if request.HasField("keys") else None,
        list_digest=checked_text(request.alternatives_digest, "digest", _MAX_NAME) or None,
        term=term,
        purpose=purpose,
        policy=policy,
        priority=tenure.priority,
        duration=_ttl(request) if tenure.term == api.TERM_HEARTBEAT else _duration(request),
        keep_for=checked_duration(tenure.keep_for, "time to keep it") if tenure.HasField("keep_for") else None,
        process=_process(tenure.process) if tenure.HasField("process") else None,
        override_reason=required_reason(tenure.override_reason) if tenure.override_reason else None,
        note=checked_text(request.note, "note", MAX_NOTE),
        station=checked_text(request.station, "station", _MAX_NAME),
        run_id=checked_text(request.run_id, "run id", _MAX_NAME) or None,
        confirm_within=confirm_within if request.run_id else None,
        needed_for=checked_duration(tenure.needed_for, "time needed") if tenure.HasField("needed_for") else None,
        reservation_id=checked_id(request.reservation_id, "reservation id") if request.reservation_id else None,
        is_check=request.is_check,
        is_admin=caller.is_admin,
        exceed_term_reason=checked_excess(tenure.exceed_term_reason, _duration(request), caller)
        if tenure.exceed_term_reason
        else None,
    )
    if command.keys or command.list_digest:
        return command
    content = alternatives.storable_inline(request.alternatives)
    if caller.service is None:
        if not alternatives.only_locks(request.alternatives):
            raise not_available()
        alternatives.require_few_keys(request.alternatives)
    return replace(command, list_digest=digest_of(request.alternatives), list=content)


def checked_excess(reason: str, duration: timedelta | None, caller: Caller) -> str:
    """An admin's reason for exceeding a term."""
    if not caller.is_admin:
        raise not_available()
    if duration is None or duration > _LONGEST_EXCESS:
        raise InvalidArgument(f"To exceed a term, give a booking's duration, of at most {_LONGEST_EXCESS.days} days.")
    return required_reason(reason)


def whereabouts_of(process: api.Process) -> dict[str, str]:
    """The part of a process's identity that a witness must share."""
    return {
        name: checked_text(getattr(process, name), name, _MAX_HOST) for name in ("host", "boot_id", "pid_namespace")
    }


def _process(process: api.Process) -> dict[str, object]:
    return {**whereabouts_of(process), "pid": process.pid, "start_time": process.start_time}


def _keys(request: AcquireLeaseRequest, caller: Caller) -> list[str]:
    keys = alternatives.checked_keys(request.keys.keys)
    if caller.service is None and not all(key.startswith(LOCK) for key in keys):
        raise not_available()
    return keys


@cache
def _names_of(
    term: api.Term.ValueType, purpose: api.Purpose.ValueType, policy: api.HandOverPolicy.ValueType
) -> tuple[str, str, str]:
    for enum, value in ((api.Term, term), (api.Purpose, purpose), (api.HandOverPolicy, policy)):
        if value not in enum.values():
            raise InvalidArgument(f"There is no {enum.DESCRIPTOR.name} number {value}.")
    usual = api.HAND_OVER_POLICY_PREEMPT if term == api.TERM_HEARTBEAT else api.HAND_OVER_POLICY_WAIT
    return (
        api.Term.Name(term or api.TERM_BOOKING),
        api.Purpose.Name(purpose or api.PURPOSE_PRODUCTION),
        api.HandOverPolicy.Name(policy or usual),
    )


def _require_rights(tenure: api.Tenure, caller: Caller) -> None:
    maintains = tenure.purpose == api.PURPOSE_MAINTENANCE
    if (
        (maintains and not caller.has(FEATURE_MAINTENANCE))
        or (tenure.override_reason and not caller.is_admin)
        or (tenure.priority > caller.user.priority_ceiling and not caller.is_admin)
    ):
        raise not_available()
    if tenure.priority > HIGHEST_PRIORITY:
        raise LimitExceeded(f"A priority is at most {HIGHEST_PRIORITY:,}.")
    if tenure.override_reason and not maintains:
        raise InvalidArgument("Only maintenance may override freezes and pins. Ask for maintenance too.")


def _ttl(request: AcquireLeaseRequest) -> timedelta | None:
    if request.HasField("duration"):
        raise InvalidArgument("A heartbeat lease has a TTL and no duration. Leave the duration out.")
    ttl = checked_duration(request.tenure.ttl, "TTL") if request.tenure.HasField("ttl") else None
    if ttl and ttl < SHORTEST_TTL:
        raise InvalidArgument(f"A TTL is at least {SHORTEST_TTL.seconds} s. Give a longer one.")
    return ttl


def _duration(request: AcquireLeaseRequest) -> timedelta | None:
    if request.tenure.HasField("ttl") or request.tenure.HasField("process"):
        raise InvalidArgument("Only a heartbeat lease has a TTL or a process. Set the term to TERM_HEARTBEAT.")
    if request.tenure.HasField("needed_for"):
        raise InvalidArgument("A booking is needed for its duration. Leave needed_for out.")
    if request.tenure.HasField("keep_for"):
        raise InvalidArgument("Only a heartbeat lease can be kept as a booking. Leave keep_for out.")
    return checked_duration(request.duration, "duration") if request.HasField("duration") else None
