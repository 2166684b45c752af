"""Who a gateway takes a job for."""

import re
from typing import Literal

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.keys import fold

_LONGEST_ACTOR = 128


def actor_of(job: api.Job, per: Literal["job", "bed"]) -> str:
    if per == "job":
        return f"{job.owner}/{job.job_id}"
    # A bed's name may be in any script, and a header is ASCII.
    name = re.sub(r"[^a-z0-9._-]", lambda letter: f"@{ord(letter[0]):x}", fold(job.bed))
    return f"bed/{name}"[:_LONGEST_ACTOR]


def job_id_in(words: str) -> str:
    """Of the first job that a gateway's words name as an actor, or empty."""
    found = re.search(r"/([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", words)
    return found[1] if found else ""
