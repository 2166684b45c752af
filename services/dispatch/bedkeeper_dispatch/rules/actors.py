"""The actor name under which a job calls its gateway."""

import re
from typing import Literal

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.keys import fold

_MAX_ACTOR_LENGTH = 128


def actor_of(job: api.Job, per: Literal["job", "bed"]) -> str:
    if per == "job":
        return f"{job.owner}/{job.job_id}"
    # A bed's name may be in any script, and a header is ASCII.
    name = re.sub(r"[^a-z0-9._-]", lambda letter: f"@{ord(letter[0]):x}", fold(job.bed))
    return f"bed/{name}"[:_MAX_ACTOR_LENGTH]


def job_id_in(message: str) -> str:
    """The id of the first job that a gateway's message names as an actor, or empty."""
    found = re.search(r"/([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", message)
    return found[1] if found else ""
