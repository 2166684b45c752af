"""One exception class per reason. Services raise them and the client rebuilds them, always from the reason."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from google.rpc import code_pb2 as codes

from bedkeeper.api.errors.v1 import errors_pb2 as reasons

if TYPE_CHECKING:
    from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import JobFile

_PREFIX = "REASON_"
_BY_REASON: dict[str, type[BedkeeperError]] = {}


@dataclass(frozen=True)
class Violation:
    """One of several problems with an input, at a JSON pointer."""

    pointer: str
    description: str


class BedkeeperError(Exception):
    """Any failure. The message says what to do next; `metadata` holds the same facts for programs."""

    reason: str = ""
    code: ClassVar[int] = codes.UNKNOWN

    def __init_subclass__(cls, reason: reasons.Reason.ValueType | None = None, code: int | None = None) -> None:
        if code is not None:
            cls.code = code
        if reason is not None:
            cls.reason = reasons.Reason.Name(reason).removeprefix(_PREFIX)
            _BY_REASON[cls.reason] = cls

    def __init__(self, message: str, /, violations: Iterable[Violation] = (), **metadata: str) -> None:
        super().__init__(message)
        self.message = message
        self.violations = tuple(violations)
        self.metadata = metadata


class Refused(BedkeeperError):
    """A definite no: the call changed nothing."""


class Busy(Refused):
    """Refused for now. The same call may succeed later."""


class LeaseLost(Refused):
    """The lease no longer gives the right to touch its devices."""


class InvalidArgument(Refused, reason=reasons.REASON_INVALID_ARGUMENT, code=codes.INVALID_ARGUMENT):
    """An argument is malformed."""


class Unauthenticated(Refused, reason=reasons.REASON_UNAUTHENTICATED, code=codes.UNAUTHENTICATED):
    """The token is missing, forged, expired or revoked."""


class NotAvailableToYou(Refused, reason=reasons.REASON_NOT_AVAILABLE_TO_YOU, code=codes.PERMISSION_DENIED):
    """The caller may not do this. It says nothing about whether the object exists."""


class NotFound(Refused, reason=reasons.REASON_NOT_FOUND, code=codes.NOT_FOUND):
    """No such bed, lease, document, user or token."""


class AlreadyExists(Refused, reason=reasons.REASON_ALREADY_EXISTS, code=codes.ALREADY_EXISTS):
    """The name is taken."""


class RequestIdReused(Refused, reason=reasons.REASON_REQUEST_ID_REUSED, code=codes.INVALID_ARGUMENT):
    """The request id was used before with other arguments."""


class LimitExceeded(Refused, reason=reasons.REASON_LIMIT_EXCEEDED, code=codes.INVALID_ARGUMENT):
    """The input is past a documented limit."""


class Unavailable(BedkeeperError, reason=reasons.REASON_UNAVAILABLE, code=codes.UNAVAILABLE):
    """A service or its database could not be reached, and nothing was changed."""


class OutcomeUnknown(BedkeeperError, reason=reasons.REASON_OUTCOME_UNKNOWN, code=codes.UNAVAILABLE):
    """The answer was lost. Repeat the call with the same request id to learn what happened."""


class Internal(BedkeeperError, reason=reasons.REASON_INTERNAL, code=codes.INTERNAL):
    """A fault in Bedkeeper. The call may have taken effect."""


class LeaseUnavailable(Busy, reason=reasons.REASON_LEASE_UNAVAILABLE, code=codes.FAILED_PRECONDITION):
    """Someone holds a key. `metadata["free_at"]` is the earliest free time, if one can be promised."""


class AddressesExhausted(Busy, reason=reasons.REASON_ADDRESSES_EXHAUSTED, code=codes.FAILED_PRECONDITION):
    """The subnet has too few free addresses."""


class UnderMaintenance(Busy, reason=reasons.REASON_UNDER_MAINTENANCE, code=codes.FAILED_PRECONDITION):
    """Someone is working on the bed. `metadata["holder"]` says who."""


class QuotaExceeded(Busy, reason=reasons.REASON_QUOTA_EXCEEDED, code=codes.FAILED_PRECONDITION):
    """The user or their team would hold too many beds. `metadata` has `limit` and `held`."""


class KeyFrozen(LeaseLost, reason=reasons.REASON_KEY_FROZEN, code=codes.FAILED_PRECONDITION):
    """A device of the lease is frozen, and may not be touched until it is thawed."""


class PinConflict(Refused, reason=reasons.REASON_PIN_CONFLICT, code=codes.FAILED_PRECONDITION):
    """The pin id has been used, or the service has another pin on the key."""


class HistoryPruned(Refused, reason=reasons.REASON_HISTORY_PRUNED, code=codes.OUT_OF_RANGE):
    """Events after the cursor are gone."""


class LeaseExpired(LeaseLost, reason=reasons.REASON_LEASE_EXPIRED, code=codes.FAILED_PRECONDITION):
    """The lease has ended and cannot be revived."""


class FencingStale(LeaseLost, reason=reasons.REASON_FENCING_STALE, code=codes.FAILED_PRECONDITION):
    """The lease was forced out, or the keys are someone else's. Stop using them."""


class LeaseTermExceeded(Refused, reason=reasons.REASON_LEASE_TERM_EXCEEDED, code=codes.OUT_OF_RANGE):
    """The term is over a cap."""


class AlternativesUnknown(Refused, reason=reasons.REASON_ALTERNATIVES_UNKNOWN, code=codes.FAILED_PRECONDITION):
    """The lease service has no list with that digest."""


class LeaseStateConflict(Refused, reason=reasons.REASON_LEASE_STATE_CONFLICT, code=codes.FAILED_PRECONDITION):
    """The lease is not in a state that allows this."""


class InvalidDocument(Refused, reason=reasons.REASON_INVALID_DOCUMENT, code=codes.INVALID_ARGUMENT):
    """The document is refused whole. `violations` lists the problems."""


class DocumentChanged(Refused, reason=reasons.REASON_DOCUMENT_CHANGED, code=codes.ABORTED):
    """Someone else published in the meantime."""


class NoMatchingBed(Refused, reason=reasons.REASON_NO_MATCHING_BED, code=codes.FAILED_PRECONDITION):
    """No bed could ever meet the need."""


class BuildMismatch(Refused, reason=reasons.REASON_BUILD_MISMATCH, code=codes.FAILED_PRECONDITION):
    """The named bed carries another build."""


class UndeclaredLease(Refused, reason=reasons.REASON_UNDECLARED_LEASE, code=codes.FAILED_PRECONDITION):
    """A workflow asked for a lease that it has not declared."""


class ManifestChanged(Refused, reason=reasons.REASON_MANIFEST_CHANGED, code=codes.ABORTED):
    """The manifest changed during a wait, and the bed no longer meets the need."""


class JobConflict(Refused, reason=reasons.REASON_JOB_CONFLICT, code=codes.FAILED_PRECONDITION):
    """A job's state does not allow this, or an earlier job stands in the way. `metadata["job_id"]` names it."""


class GatewayUnusable(Refused, reason=reasons.REASON_GATEWAY_UNUSABLE, code=codes.FAILED_PRECONDITION):
    """A gateway could not be reached or read."""


class DeviceUnavailable(Busy, reason=reasons.REASON_DEVICE_UNAVAILABLE, code=codes.FAILED_PRECONDITION):
    """A device, an instrument or a power controller cannot be used now, and no command was sent."""


class CommandUnknown(BedkeeperError, reason=reasons.REASON_COMMAND_UNKNOWN, code=codes.ABORTED):
    """A command may have reached the instrument or the power controller. It is not sent again."""


class Incomplete(BedkeeperError):
    """Not all of a job's files or output could be had. Only the client raises it."""

    reason = "INCOMPLETE"
    # The job's whole list, if some files were saved. Those that were not have a `problem`.
    files: Sequence[JobFile] = ()


def error_for(reason: str, message: str) -> BedkeeperError:
    """The error for a reason's name. A reason from a newer server gives a plain `BedkeeperError` that keeps it."""
    name = reason.removeprefix(_PREFIX)
    error = _BY_REASON.get(name, BedkeeperError)(message)
    error.reason = name
    return error
