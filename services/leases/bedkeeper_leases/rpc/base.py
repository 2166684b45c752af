"""What the groups of RPCs share."""

from google.protobuf.message import Message

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import checked_duration, checked_text
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller, Service
from bedkeeper_leases.service import Leases
from bedkeeper_leases.views import Row

MAX_NOTE = 1000
# The services that hold leases for users.
AGENTS = (Service.ORCHESTRATOR, Service.DISPATCH, Service.BROKER)


class Servicer:
    def __init__(self, leases: Leases, authenticator: Authenticator) -> None:
        self._leases = leases
        self._authenticator = authenticator

    def _lease(self, answer: Row, caller: Caller) -> Lease:
        return self._leases.viewer(caller).lease(answer["lease"])


def seconds(request: Message, field: str) -> float | None:
    """A duration field for the SQL functions, or None if it is absent."""
    return checked_duration(getattr(request, field), field).total_seconds() if request.HasField(field) else None


def required_reason(reason: str) -> str:
    if not reason.strip():
        raise InvalidArgument("Give a reason. It is recorded, and shown to whoever this affects.")
    return checked_text(reason.strip(), "reason", MAX_NOTE)
