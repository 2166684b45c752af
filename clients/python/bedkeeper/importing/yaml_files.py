"""Reads YAML as mappings, lists and text. No tag is acted on, and 10.10 stays 10.10. It needs the `import` extra."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

import yaml

from bedkeeper.errors import LimitExceeded
from bedkeeper.importing.collected import Collected, unreadable
from bedkeeper.importing.secrets import names_a_secret
from bedkeeper.importing.values import BadValue, tidy

_MAX_VALUES, _MAX_DEPTH = 1_000_000, 32
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(?:str|int|float|bool|null|seq|map|set|python/tuple)")
_NO_PLAIN_SPACE = re.compile(r"^[ -]*[^\S\x00-\x7f]|^[^#\n]*?:[^\S\x00-\x7f]", re.MULTILINE)


def read_yaml(origin: str, text: str, collected: Collected) -> Any:
    if found := _NO_PLAIN_SPACE.search(text):
        line = text.count("\n", 0, found.end()) + 1
        raise unreadable(f"{origin}, line {line}", "It has a space that is not a plain one. Replace it.")
    events = yaml.parse(text, Loader=yaml.CBaseLoader)
    composer = _Composer(origin, events, collected)
    try:
        found_documents = [
            composer.value(next(events), 0) for event in events if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.MarkedYAMLError as error:
        # libyaml's own words quote nothing from the file.
        where = f"{origin}, line {error.problem_mark.line + 1}" if error.problem_mark else origin
        raise unreadable(where, f"It is not YAML: {error.problem}. Check the quotes and indentation.") from None
    except yaml.YAMLError:
        raise unreadable(origin, "It holds a control character. Save it as UTF-8 text.") from None
    if len(documents := list(filter(None, found_documents))) > 1:
        raise unreadable(origin, "It holds several YAML documents. Give each a file of its own.")
    return documents[0] if documents else None


class _Composer:
    def __init__(self, origin: str, events: Iterator[Any], collected: Collected) -> None:
        self._origin, self._events, self._collected = origin, events, collected
        self._anchors: dict[str, tuple[Any, int]] = {}
        # As if aliases were expanded, so that a bomb is refused as it is read.
        self._count = 0

    def value(self, event: Any, depth: int) -> Any:
        before = self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise unreadable(
                    self._line(event), "An alias has no anchor. Put quotes around text that starts with *."
                )
            value, size = self._anchors[event.anchor]
            self._grow(size, depth)
            return value
        self._grow(1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.implicit[0] and event.value in _NULLS else tidy(event.value)
            self._grow(len(event.value) // 100, depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(each, depth + 1) for each in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.tag and not _PLAIN_TAG.fullmatch(event.tag):
            self._collected.leave_out(self._line(event), "a value with a YAML tag, as no tag is acted on")
            value = None
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self._children():
            key, value = self.value(event, depth), self.value(next(self._events), depth)
            if not isinstance(key, str):
                raise unreadable(self._line(event), "A key is not text. Put quotes around it.")
            if key in own:
                raise unreadable(self._line(event), "This key is repeated. Keep one of them.")
            if isinstance(value, str) and names_a_secret(key):
                self._collected.secrets.add(value)
            own[key] = value
        merged = own.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if isinstance(defaults, dict):
                own |= {key: value for key, value in defaults.items() if key not in own}
        return own

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _grow(self, count: int, depth: int) -> None:
        self._count += count
        if self._count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise LimitExceeded(
                f"{self._origin} has over {_MAX_VALUES:,} values with its aliases expanded, or is nested over "
                f"{_MAX_DEPTH} deep, which are the limits."
            )

    def _line(self, event: Any) -> str:
        return f"{self._origin}, line {event.start_mark.line + 1}"


def mapping(value: Any, what: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise BadValue(f"{what} is not a mapping. Check its indentation.")
    return value or {}


def text(value: Any, what: str) -> str:
    if value is not None and not isinstance(value, str):
        raise BadValue(f"{what} is a list or a mapping where text belongs. Write one value.")
    return value or ""


def shown(key: str) -> str:
    """With the space after its colon missing, a password is part of a key."""
    return key if re.fullmatch(r"[\w./-]{1,128}", key) else "(a key that is not shown)"


def leave_out_others(fields: dict[str, Any], read: Collection[str], origin: str, collected: Collected) -> None:
    for key, value in fields.items():
        if key not in read and value:
            collected.leave_out(origin, shown(key))
