"""Parses a gateway's answer strictly: a field that is missing or of another type is None, and never a default."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jsonpointer import JsonPointer, JsonPointerException

from bedkeeper_definitions.model import Definition

_MAX_QUOTE_LENGTH = 300
_pointer = lru_cache(maxsize=1024)(JsonPointer)


def clean(text: str) -> str:
    """Replaces NULs and lone surrogates, which JSON allows but protobuf or PostgreSQL does not."""
    return text.replace("\0", "\ufffd").encode(errors="replace").decode()


def quote(value: object) -> str:
    text = clean(value if isinstance(value, str) else json.dumps(value))
    return text if len(text) <= _MAX_QUOTE_LENGTH else f"{text[:_MAX_QUOTE_LENGTH]}..."


@dataclass(frozen=True)
class Fields:
    value: Any = None

    def at(self, pointer: str | None) -> Any:
        with suppress(JsonPointerException, TypeError, ValueError):
            found = _pointer(pointer).resolve(self.value, None) if pointer and isinstance(self.value, dict) else None
            return found if isinstance(found, str | int | float | list | dict) else None
        return None

    def text(self, pointer: str | None) -> str | None:
        return clean(found) if isinstance(found := self.at(pointer), str) else None

    def number(self, pointer: str | None) -> float | None:
        found = self.at(pointer)
        is_number = isinstance(found, int | float) and not isinstance(found, bool)
        return found if is_number and abs(found) < 2**53 and math.isfinite(found) else None

    def items(self, pointer: str | None) -> list["Fields"]:
        return list(map(Fields, found)) if isinstance(found := self.at(pointer), list) else []


@dataclass(frozen=True)
class Reply(Fields):
    # The digest of the stored reply. Empty if there was none.
    evidence: str = ""
    version: str = ""
    is_ok: bool = False
    # What went wrong, unless it is ok.
    error: str = ""
    is_certainly_unsent: bool = False


def read_reply(raw: bytes, definition: Definition, *, evidence: str, version: str = "") -> Reply:
    """`raw` is a JSON-RPC response to an MCP tool call."""
    message = Fields(_parsed(raw))
    answer = message.at("/result/structuredContent")
    if not isinstance(answer, dict):
        answer = _parsed(message.text("/result/content/0/text") or "")
    fields = Fields(answer)
    if fields.at(definition.success) is True and not message.at("/result/isError") and not message.at("/error"):
        return Reply(answer, evidence, version, is_ok=True)
    detail = fields.text(definition.error) or message.text("/error/message") or message.text("/result/content/0/text")
    return Reply(answer, evidence, version, error=f"The gateway says: {quote(detail or 'nothing that can be read')}")


def is_worth_retrying(reply: Reply, definition: Definition) -> bool:
    return not reply.evidence or any(reply.at(each.pointer) in each.values for each in definition.read_retry_when)


def is_unreached(reply: Reply, definition: Definition) -> bool:
    """Whether a probe failed on its way to the device. One that the gateway turned down says nothing about that."""
    return not reply.is_ok and reply.text(definition.receipt.stage) not in definition.receipt.stages


def _parsed(text: str | bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None
