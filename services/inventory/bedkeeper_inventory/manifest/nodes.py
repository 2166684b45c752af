"""Reads typed values out of a tree. A bad value is reported and read as absent, so that reading can go on."""

import unicodedata
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import TypeVar

from bedkeeper.contract.device_types import squeezed
from bedkeeper.contract.keys import fold
from bedkeeper_inventory.manifest.report import Report, child_pointer, quoted
from bedkeeper_inventory.manifest.trees import Tree, Unquoted

MAX_NAME = 128
MAX_TEXT = 1000
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
# Control characters and lone surrogates.
_UNSTORABLE = ("Cc", "Cs")

_Choice = TypeVar("_Choice")


def field_name(key: str) -> str:
    return fold(key).replace("-", "_")


def is_ignored(key: str) -> bool:
    return key.lstrip().startswith("_") or field_name(key) == "note"


def nearest(word: str, known: Collection[str]) -> str:
    """A question that suggests the nearest known word, or nothing."""
    close = get_close_matches(word[:MAX_NAME], known, n=1)
    return f"Did you mean {close[0]!r}? " if close else ""


class Node:
    __slots__ = ("_parent", "_step", "report", "value")

    def __init__(self, value: Tree, report: Report, parent: "Node | None" = None, step: str | int = "") -> None:
        self.value = value
        self.report = report
        self._parent = parent
        self._step = step

    @property
    def pointer(self) -> str:
        return child_pointer(self._parent.pointer, self._step) if self._parent else ""

    @property
    def key(self) -> str:
        """The key that this value stands under, as typed."""
        return str(self._step)

    @property
    def is_null(self) -> bool:
        return self.value is None or (isinstance(self.value, Unquoted) and self.value in _NULLS)

    def error(self, message: str, fix: str) -> None:
        self.report.error(self.pointer, message, fix)

    def warn(self, message: str, fix: str) -> None:
        self.report.warn(self.pointer, message, fix)

    def child(self, step: str | int, value: Tree = None) -> "Node":
        return Node(value, self.report, self, step)

    def holding(self, value: Tree, report: Report | None = None) -> "Node":
        """Another value in the same place."""
        return Node(value, report or self.report, self._parent, self._step)

    def is_mapping(self, what: str) -> bool:
        if not isinstance(self.value, dict):
            self.error(f"This is not {what}.", "Write it as a mapping of keys to values.")
        return isinstance(self.value, dict)

    def entries(self) -> list["Node"]:
        if self.is_null or not self.is_mapping("a mapping"):
            return []
        assert isinstance(self.value, dict)
        return [self.child(key, value) for key, value in self.value.items()]

    def fields(self, known: Collection[str], set_aside: Collection[str] = ()) -> "Fields":
        """The keys to set aside are neither read nor unknown."""
        found = Fields(self)
        for entry in self.entries():
            name = field_name(entry.key)
            if name in found:
                entry.error(f"The key {quoted(entry.key)} is repeated, in another spelling.", "Keep one of them.")
            elif name in known:
                found[name] = entry
            elif name in set_aside:
                found.put_aside(entry)
            elif not is_ignored(entry.key) and self.report.takes_warnings:
                advice = nearest(name, [*known, *set_aside]) or f"The known keys are {', '.join(known)}. "
                entry.warn(f"The key {quoted(entry.key)} is unknown and has no effect.", advice.strip())
        return found

    def items(self) -> list["Node"]:
        """A list's items. Null is an empty list, and one piece of text a list of one."""
        if isinstance(self.value, list):
            return [self.child(index, item) for index, item in enumerate(self.value)]
        if isinstance(self.value, dict):
            self.error("This is a mapping where a list belongs.", "Put '- ' before each item, or use [ ].")
            return []
        return [self] if self.text() else []

    def text(self) -> str:
        """Empty for null."""
        return "" if self.is_null else self.literal()

    def literal(self) -> str:
        """The text as typed, even a word that YAML reads as null."""
        if self.value is None:
            return ""
        if not isinstance(self.value, str):
            self.error("This is a list or a mapping where text belongs.", "Write one value, in quotes if need be.")
            return ""
        text = self.value.strip()
        if len(text) > MAX_TEXT:
            self.error(f"This text is over {MAX_TEXT:,} characters.", "Shorten it.")
        elif not text.isprintable() and any(unicodedata.category(letter) in _UNSTORABLE for letter in text):
            self.error(f"{quoted(text)} holds a control character.", "Remove it.")
        else:
            return text
        return ""

    def required(self, what: str) -> str:
        problems = len(self.report.problems)
        text = self.literal()
        if not text and len(self.report.problems) == problems:
            self.error(f"The {what} is missing.", "Add it.")
        return text

    def name(self) -> str:
        name = self.required("name")
        if "/" in name:
            self.error(f"The name {quoted(name)} holds a '/'.", "Use another character, such as '-'.")
        elif len(fold(name)) > MAX_NAME:
            self.error(f"The name is over {MAX_NAME} characters.", "Shorten it.")
        return name

    def choice(self, what: str, choices: Mapping[str, _Choice]) -> _Choice | None:
        text = self.required(what)
        found = next((choice for word, choice in choices.items() if squeezed(word) == squeezed(text)), None)
        if text and found is None:
            self.error(f"The {what} {quoted(text)} is unknown.", f"Write one of {', '.join(choices)}.")
        return found


class Fields(dict[str, Node]):
    """A mapping's known fields. One that is missing reads as null."""

    def __init__(self, owner: Node) -> None:
        self._owner = owner
        self._aside: dict[str, Tree] = {}

    @property
    def has_set_aside(self) -> bool:
        return bool(self._aside)

    def put_aside(self, entry: Node) -> None:
        self._aside[entry.key] = entry.value

    def set_aside(self, report: Report) -> Node:
        """The mapping with only the keys that were set aside. Its problems go to this report."""
        return self._owner.holding(self._aside, report)

    def __missing__(self, name: str) -> Node:
        return self._owner.child(name)


class Names:
    """Reports a name that repeats in any letter case."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._first: dict[str, Node] = {}

    def is_new(self, name: str, node: Node) -> bool:
        first = self._first.setdefault(fold(name), node)
        if name and first is not node:
            node.error(
                f"The {self._what} {quoted(name)} is already at {first.pointer}.",
                "Rename or remove one of them; letter case makes no difference.",
            )
        return bool(name) and first is node
