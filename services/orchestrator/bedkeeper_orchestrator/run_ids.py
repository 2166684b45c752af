"""Works out a run's id from its request, so that every try of one request names the same run."""

from hashlib import sha256
from uuid import UUID, uuid4, uuid5

from bedkeeper_common.arguments import checked_text
from bedkeeper_common.callers import Caller
from bedkeeper_common.request_ids import MAX_REQUEST_ID

_RUN_IDS = UUID("6f1c7d0e-5b0a-4c57-9d0b-8a6e2f3b41c9")


def run_id_for(caller: Caller, request_id: str) -> UUID:
    checked_text(request_id, "request_id", MAX_REQUEST_ID)
    if not request_id:
        return uuid4()
    # No user's name holds a colon, so a user can neither spend nor cancel an id that a service uses in their name.
    if caller.service:
        # A migration of the lease service works out the same id, and PostgreSQL has no SHA-1 for uuid5.
        return UUID(bytes=sha256(f"{caller.actor} for {caller.name} {request_id}".encode()).digest()[:16])
    return uuid5(_RUN_IDS, f"{caller.name} {request_id}")
