"""Between YAML and trees."""

from dataclasses import dataclass, field
from typing import Any

import yaml

from bedkeeper.contract.limits import MAX_DOCUMENT_BYTES
from bedkeeper.errors import LimitExceeded
from bedkeeper_inventory.manifest import unicode_spaces
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.manifest.trees import (
    MAX_DEPTH,
    Tree,
    Unquoted,
    repeated,
    require_length,
    too_deep,
)


def write_yaml(tree: Tree) -> bytes:
    """In block style, with each list of plain values on one line."""
    return _dump(tree, is_flow=False).encode()


def write_flow(tree: Tree) -> str:
    """On one line, and safe inside brackets."""
    return _dump([tree], is_flow=True).strip()[1:-1]


def _dump(tree: Tree, *, is_flow: bool) -> str:
    return yaml.dump(tree, Dumper=_Dumper, default_flow_style=is_flow, sort_keys=False, allow_unicode=True, width=-1)


def read_yaml(content: bytes, report: Report) -> Tree:
    """Raises yaml.YAMLError."""
    return _Composer(report).compose(content)


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_unquoted(dumper: _Dumper, text: Unquoted) -> yaml.ScalarNode:
    tag = dumper.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
    return dumper.represent_scalar(tag, str(text))


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')


def _represent_list(dumper: _Dumper, items: list[Tree]) -> yaml.SequenceNode:
    is_plain = all(isinstance(item, str) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_plain or None)


_Dumper.add_representer(Unquoted, _represent_unquoted)
_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)


@dataclass
class _Value:
    """A value with the size and depth that it has once its aliases are expanded."""

    tree: Any
    size: int
    depth: int = 0


@dataclass
class _OpenCollection:
    value: _Value
    anchor: str | None
    is_block: bool
    key: str | None = None
    key_line: int = 0
    merged: list[dict[str, Tree]] = field(default_factory=list)


class _Composer:
    """Builds a tree from YAML's events. An alias is measured, not copied, so a bomb is refused as it is read."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._anchors: dict[str, _Value] = {}
        self._documents: list[Tree] = []
        self._open: list[_OpenCollection] = []
        self._size = 0

    def compose(self, content: bytes) -> Tree:
        for event in yaml.parse(content, Loader=yaml.CBaseLoader):
            if isinstance(event, yaml.ScalarEvent):
                value = _Value(Unquoted(event.value) if event.implicit[0] else event.value, len(event.value) + 1)
                self._grow(value.size)
                self._check_spaces(event)
                self._add(value, event.anchor, event)
            elif isinstance(event, yaml.CollectionStartEvent):
                self._start(event)
            elif isinstance(event, yaml.CollectionEndEvent):
                closed = self._open.pop()
                for defaults in closed.merged:
                    closed.value.tree.update({k: v for k, v in defaults.items() if k not in closed.value.tree})
                self._add(closed.value, closed.anchor, event)
            elif isinstance(event, yaml.AliasEvent):
                self._add(self._alias(event), None, event)
        return self._documents[0] if self._documents else None

    def _check_spaces(self, event: yaml.ScalarEvent) -> None:
        if not self._open:
            return
        parent = self._open[-1]
        assert event.start_mark
        is_key = isinstance(parent.value.tree, dict) and parent.key is None
        if is_key:
            parent.key_line = event.start_mark.line
        follows = parent.key is not None and parent.key_line == event.start_mark.line
        unicode_spaces.check_scalar(
            event, self._report, follows_its_key=follows, is_block_key=is_key and parent.is_block
        )

    def _start(self, event: yaml.CollectionStartEvent) -> None:
        if len(self._open) >= MAX_DEPTH:
            raise too_deep()
        empty: Tree = {} if isinstance(event, yaml.MappingStartEvent) else []
        self._grow(1)
        self._open.append(_OpenCollection(_Value(empty, 1, 1), event.anchor, is_block=not event.flow_style))

    def _alias(self, event: yaml.AliasEvent) -> _Value:
        if (value := self._anchors.get(event.anchor or "")) is None:
            raise _malformed(f"the alias *{event.anchor} has no complete anchor before it", event)
        if len(self._open) + value.depth > MAX_DEPTH:
            raise too_deep()
        self._grow(value.size)
        return value

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_DOCUMENT_BYTES:
            raise LimitExceeded("With its aliases expanded the file is over 32 MiB, which is the limit. Use fewer.")

    def _add(self, value: _Value, anchor: str | None, event: yaml.Event) -> None:
        if anchor:
            self._anchors[anchor] = value
        if not self._open:
            self._add_document(value.tree, event)
            return
        parent = self._open[-1]
        parent.value.size += value.size
        parent.value.depth = max(parent.value.depth, value.depth + 1)
        if isinstance(parent.value.tree, list):
            parent.value.tree.append(value.tree)
            if len(self._open) == 2:
                require_length(parent.value.tree, self._path())
        elif parent.key is not None:
            self._set(parent, parent.key, value.tree, event)
            parent.key = None
        elif isinstance(value.tree, str):
            parent.key = value.tree
        else:
            raise _malformed("a key must be text", event)

    def _add_document(self, tree: Tree, event: yaml.Event) -> None:
        if tree == "":  # As after a closing "---".
            return
        if self._documents:
            raise _malformed("a second document ends here, and a file holds one", event)
        self._documents.append(tree)

    def _set(self, parent: _OpenCollection, key: str, tree: Any, event: yaml.Event) -> None:
        if key == "<<" and isinstance(key, Unquoted):
            sources = tree if isinstance(tree, list) else [tree]
            if not all(isinstance(source, dict) for source in sources):
                raise _malformed("<< merges only mappings", event)
            parent.merged += sources
        elif key in parent.value.tree:
            repeated(key, self._path(), self._report)
        else:
            parent.value.tree[key] = tree

    def _path(self) -> list[str | int]:
        return [len(o.value.tree) if isinstance(o.value.tree, list) else o.key or "" for o in self._open[:-1]]


def _malformed(problem: str, event: yaml.Event) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
