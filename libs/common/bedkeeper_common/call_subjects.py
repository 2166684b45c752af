"""The bed, lease, job and run that a call is about, for its log line and its span.

A name comes only from an answer, and an id from a request only if it is one. So no text of a caller's gets there.
"""

import re
from collections.abc import Iterator
from operator import attrgetter

from google.protobuf.descriptor import Descriptor, MethodDescriptor
from google.protobuf.message import Message

from bedkeeper.errors import BedkeeperError

_ID = re.compile(r"[0-9a-f-]{36}")
_IDS = ("lease_id", "job_id", "run_id")
# By the type of an answer's part: each subject, and its field.
_PARTS = {
    "Lease": {"lease_id": "lease_id", "bed": "label"},
    "Job": {"job_id": "job_id", "lease_id": "lease_id", "bed": "bed"},
    "Run": {"run_id": "run_id"},
    "DetachedWait": {"run_id": "wait_id", "lease_id": "lease_id", "bed": "bed"},
}
_IN_ERRORS = {"bed": "label", "cause": "cause", "holder": "holder", "lease_id": "lease_id", "job_id": "job_id"}


class Subjects:
    """Finds the fields of one RPC once, so that each call only reads them."""

    def __init__(self, method: MethodDescriptor) -> None:
        self._in_request = [name for name in _IDS if name in method.input_type.fields_by_name]
        self._in_response = [(name, attrgetter(path)) for name, path in _paths(method.output_type)]

    def of_request(self, request: Message) -> dict[str, str]:
        return {name: value for name in self._in_request if _ID.fullmatch(value := getattr(request, name))}

    def of_response(self, response: Message) -> dict[str, str]:
        return {name: value for name, read in self._in_response if (value := read(response))}


def subjects_of_error(error: BedkeeperError) -> dict[str, str]:
    return {name: value for name, key in _IN_ERRORS.items() if (value := error.metadata.get(key))}


def _paths(response: Descriptor) -> Iterator[tuple[str, str]]:
    for part in response.fields:
        if part.message_type and not part.is_repeated:
            for name, field in _PARTS.get(part.message_type.name, {}).items():
                yield name, f"{part.name}.{field}"
