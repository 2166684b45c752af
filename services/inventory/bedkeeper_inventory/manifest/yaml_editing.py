"""Changes a YAML file to hold another tree, and leaves the rest of its text alone: comments, anchors and layout.

libyaml says where each value starts and ends. Only the values that differ are written again.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

import yaml

from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.manifest.trees import Tree, Unquoted
from bedkeeper_inventory.manifest.yaml_trees import read_yaml, write_flow, write_yaml

_COMMENT = re.compile(r"(?<![^\s\]},])#[^\r\n]*")
_LINE_END = re.compile(r"[\r\n]|\Z")
_GONE = object()


def edit_yaml(content: bytes, tree: Tree, report: Report) -> bytes:
    encoding, tree = json.detect_encoding(content), _with_nulls_spelled(tree)
    editor = _Editor(content.decode(encoding))
    edited = editor.edited(tree).encode(encoding)
    try:
        if read_yaml(edited, Report()) == tree:
            return edited
    except yaml.YAMLError:
        pass
    # YAML has forms that nothing can be added to in place, such as a text block at the end of a file's last line.
    report.warn("", "The manifest's layout could not be kept.", "Its comments are now at the top of the file.")
    return "".join(f"{each}\n" for each in editor.all_comments()).encode() + write_yaml(tree)


def _with_nulls_spelled(tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: _with_nulls_spelled(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_with_nulls_spelled(item) for item in tree]
    return Unquoted("null") if tree is None else tree


@dataclass(slots=True)
class _Span:
    """A value as the file has it. A mapping's children are its keys and values in turn."""

    value: Any
    start: int
    end: int
    anchor: str | None = None
    alias: str | None = None
    children: "list[_Span] | None" = None
    # For a collection in block style: the column of its keys or dashes.
    column: int | None = None


@dataclass
class _Editor:
    _text: str
    # Each is a start, an end and the text to put between them.
    _edits: list[tuple[int, int, str]] = field(default_factory=list)
    # What each anchor stood for, and what it stands for after the edits so far.
    _before: dict[str, Any] = field(default_factory=dict)
    _after: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        events = yaml.parse(self._text, Loader=yaml.CBaseLoader)
        documents = (self._span(each, events) for each in events if isinstance(each, yaml.MappingStartEvent))
        self._root = next(documents)

    def edited(self, tree: Tree) -> str:
        self._edit(self._root, tree, 0, is_block_value=False)
        newline = "\r\n" if "\r\n" in self._text else "\n"
        pieces, done = [], 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[0]):
            pieces += [self._text[done:start], text.replace("\n", newline)]
            done = end
        return "".join([*pieces, self._text[done:]])

    def all_comments(self) -> list[str]:
        return self._comments(0, len(self._text), [self._root])

    def _span(self, event: Any, events: Iterator[Any]) -> _Span:
        span = _Span(None, event.start_mark.index, event.end_mark.index)
        if isinstance(event, yaml.AliasEvent):
            span.value, span.alias = self._before[event.anchor or ""], event.anchor
            return span
        if isinstance(event, yaml.ScalarEvent):
            span.value = Unquoted(event.value) if event.implicit[0] else event.value
            if event.style in ("|", ">"):
                span.end = span.start + len(self._text[span.start : span.end].rstrip())
        else:
            span.children = []
            while not isinstance(last := next(events), yaml.CollectionEndEvent):
                span.children.append(self._span(last, events))
            values = [each.value for each in span.children]
            span.value = _mapping(values) if isinstance(event, yaml.MappingStartEvent) else values
            if event.flow_style:
                span.end = last.end_mark.index  # type: ignore[union-attr]
            else:
                # A list that is not indented under its key starts after its first dash.
                is_past_dash = isinstance(span.value, list) and self._text[span.end : span.end + 1] != "-"
                span.column, span.end = event.end_mark.column - is_past_dash, span.children[-1].end
        if event.anchor:
            span.anchor, self._before[event.anchor] = event.anchor, span.value
        return span

    def _edit(self, span: _Span, new: Any, column: int, *, is_block_value: bool) -> None:
        """`column` is that of the nearest collection in block style around it."""
        if span.alias:
            # If its anchor changes, an alias is written out, so that one bed's change is not another's.
            if self._after[span.alias] != new:
                self._replace(span, new, column, is_block_value=is_block_value)
        elif span.children and isinstance(span.value, list) and isinstance(new, list) and new:
            self._edit_list(span, span.children, new, column if span.column is None else span.column)
        elif (
            span.children and isinstance(span.value, dict) and isinstance(new, dict) and span.value.keys() <= new.keys()
        ):
            self._edit_mapping(span, span.children, new, column if span.column is None else span.column)
        elif span.value != new:
            self._replace(span, new, column, is_block_value=is_block_value)
            return
        if span.anchor:
            self._after[span.anchor] = new

    def _edit_list(self, span: _Span, items: list[_Span], new: list[Any], column: int) -> None:
        for item, value in zip(items, new, strict=False):
            self._edit(item, value, column, is_block_value=False)
        if (dropped := items[len(new) :]) and span.column is None:
            self._cut(items[len(new) - 1].end, dropped, "", column)
        elif dropped:
            start, end = self._line_end(items[len(new) - 1].end), self._line_end(span.end)
            self._forget_anchors(dropped)
            comments = (f"\n{' ' * column}{each}" for each in self._comments(start, end, dropped))
            self._edits.append((start, end, "".join(comments)))
        elif added := new[len(items) :]:
            self._append(span, items[-1].end, added)

    def _edit_mapping(self, span: _Span, children: list[_Span], new: dict[str, Any], column: int) -> None:
        own = set()
        for key, value in zip(children[::2], children[1::2], strict=True):
            self._edit(key, key.value, column, is_block_value=False)
            own.add(key.value)
            wanted = value.value if _is_merge(key.value) else new[key.value]
            self._edit(value, wanted, column, is_block_value=span.column is not None)
        if added := {k: v for k, v in new.items() if k not in own and span.value.get(k, _GONE) != v}:
            self._append(span, children[-1].end, added)

    def _append(self, span: _Span, end: int, added: Tree) -> None:
        if span.column is None:
            self._edits.append((end, end, f", {write_flow(added)[1:-1]}"))
        else:
            self._add_lines(end, added, span.column)

    def _add_lines(self, after: int, tree: Tree, column: int) -> None:
        lines = indent(write_yaml(tree).decode(), " " * column).removesuffix("\n")
        self._edits.append((self._line_end(after), self._line_end(after), f"\n{lines}"))

    def _line_end(self, position: int) -> int:
        found = _LINE_END.search(self._text, position)
        assert found
        return found.start()

    def _replace(self, span: _Span, new: Tree, column: int, *, is_block_value: bool) -> None:
        if is_block_value and isinstance(new, list) and any(isinstance(item, dict) for item in new):
            self._cut(span.start, [span], "", column)
            self._add_lines(span.end, new, column + 2)
            return
        # After a bare colon, and in place of a list that was not indented, a value needs room.
        room = " " if span.start == span.end else "  " if span.column == column and not span.anchor else ""
        self._cut(span.start, [span], room + write_flow(new), column)

    def _cut(self, start: int, spans: list[_Span], text: str, column: int) -> None:
        """Puts text in the place of some values, followed by the comments that were among them."""
        self._forget_anchors(spans)
        comments = "".join(f"  {each}\n{' ' * (column + 1)}" for each in self._comments(start, spans[-1].end, spans))
        self._edits.append((start, spans[-1].end, text + comments))

    def _forget_anchors(self, spans: list[_Span]) -> None:
        self._after.update((span.anchor, _GONE) for span in _walk(spans) if span.anchor)

    def _comments(self, start: int, end: int, spans: list[_Span]) -> list[str]:
        found = []
        for span in _walk(spans):
            if span.children is None:
                found += _COMMENT.findall(self._text, start, span.start)
                start = span.end
                if self._text[span.start : span.start + 1] in ("|", ">"):
                    found += _COMMENT.findall(self._text[span.start : span.end].partition("\n")[0])
        return found + _COMMENT.findall(self._text, start, end)


def _walk(spans: list[_Span]) -> Iterator[_Span]:
    for span in spans:
        yield span
        yield from _walk(span.children or [])


def _is_merge(key: str) -> bool:
    return key == "<<" and isinstance(key, Unquoted)


def _mapping(keys_and_values: list[Any]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if not _is_merge(key):
            mapping[key] = value
            continue
        for defaults in value if isinstance(value, list) else [value]:
            mapping = defaults | mapping
    return mapping
