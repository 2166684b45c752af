"""Digests of protobuf messages."""

import hashlib
from typing import TypeVar

from google.protobuf.message import Message

_Message = TypeVar("_Message", bound=Message)


def digest_of(message: Message) -> str:
    """The SHA-256 of a message's deterministic encoding, in hex."""
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()


def arguments_digest(request: Message) -> str:
    """Equal for a repeat of a request, and different if its request id is reused with other arguments or RPC."""
    return f"{request.DESCRIPTOR.name}:{digest_of(request)}"


def without(message: _Message, *fields: str) -> _Message:
    """A copy with some fields cleared."""
    copy = type(message)()
    copy.CopyFrom(message)
    for field in fields:
        copy.ClearField(field)
    return copy
