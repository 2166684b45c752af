"""Checks how a caller asks to hold a lease, and puts it in the form that the SQL functions read."""

from datetime import timedelta
from functools import cache

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_MAINTENANCE
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.arguments import checked_duration, checked_text, required_reason
from bedkeeper_common.callers import Caller, not_available
from bedkeeper_leases.terms import SHORTEST_TTL
from bedkeeper_leases.views import Row

_HIGHEST_PRIORITY = 1000
_MAX_HOST = 255


def tenure_of(request: AcquireLeaseRequest, caller: Caller) -> Row:
    tenure = request.tenure
    names = _names_of(tenure.term, tenure.purpose, tenure.policy)
    _require_rights(tenure, caller)
    beats = tenure.term == api.TERM_HEARTBEAT
    span = _ttl(request) if beats else _duration(request)
    command = names | {"priority": tenure.priority, "duration": span and span.total_seconds()}
    if tenure.HasField("process"):
        process = tenure.process
        command["process"] = place_of(process) | {"pid": process.pid, "start_time": process.start_time}
    if tenure.override_reason:
        command["override_reason"] = required_reason(tenure.override_reason)
    return command


@cache
def _names_of(term: api.Term.ValueType, purpose: api.Purpose.ValueType, policy: api.HandOverPolicy.ValueType) -> Row:
    for enum, value in ((api.Term, term), (api.Purpose, purpose), (api.HandOverPolicy, policy)):
        if value not in enum.values():
            raise InvalidArgument(f"There is no {enum.DESCRIPTOR.name} number {value}.")
    usual = api.HAND_OVER_POLICY_PREEMPT if term == api.TERM_HEARTBEAT else api.HAND_OVER_POLICY_WAIT
    return {
        "term": api.Term.Name(term or api.TERM_BOOKING),
        "purpose": api.Purpose.Name(purpose or api.PURPOSE_PRODUCTION),
        "policy": api.HandOverPolicy.Name(policy or usual),
    }


def place_of(process: api.Process) -> Row:
    """The part of a process's identity that a witness must share."""
    return {
        name: checked_text(getattr(process, name), name, _MAX_HOST) for name in ("host", "boot_id", "pid_namespace")
    }


def _require_rights(tenure: api.Tenure, caller: Caller) -> None:
    maintains = tenure.purpose == api.PURPOSE_MAINTENANCE
    if (
        (maintains and not caller.has(FEATURE_MAINTENANCE))
        or (tenure.override_reason and not caller.is_admin)
        or (tenure.priority > caller.user.priority_ceiling and not caller.is_admin)
    ):
        raise not_available()
    if tenure.priority > _HIGHEST_PRIORITY:
        raise LimitExceeded(f"A priority is at most {_HIGHEST_PRIORITY:,}.")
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
    return checked_duration(request.duration, "duration") if request.HasField("duration") else None
