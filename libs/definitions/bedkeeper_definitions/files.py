"""Between definitions and their YAML or JSON."""

import json
from functools import lru_cache
from importlib.resources import files
from typing import Any

import yaml
from jsonpointer import JsonPointer
from pydantic import ValidationError

from bedkeeper.errors import InvalidArgument, InvalidDocument, Violation
from bedkeeper_definitions.contradictions import contradictions_in
from bedkeeper_definitions.model import SCHEMA, Definition

MAX_BYTES = 256 * 1024
TEMPLATES = ("bedkeeper", "cexg")
_MAX_DEPTH = 32


class UniqueKeyLoader(yaml.CSafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a key is repeated in the mapping", problem_mark=node.start_mark)
        return mapping


def looks_like_definition(content: bytes) -> bool:
    # Without its NULs, UTF-16 reads as ASCII.
    return SCHEMA.partition("@")[0].encode() + b"@" in content[:MAX_BYTES].replace(b"\0", b"")


def tree_of(content: bytes) -> Any:
    if len(content) > MAX_BYTES:
        raise _invalid(Violation("", f"A definition is at most {MAX_BYTES // 1024} KiB."))
    try:
        depth = 0
        for event in yaml.parse(content, UniqueKeyLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None) or depth > _MAX_DEPTH:
                plain = f"A definition has no YAML aliases or tags, and nests at most {_MAX_DEPTH} deep."
                raise _invalid(Violation("", plain))
        return yaml.load(content, UniqueKeyLoader)
    except ValueError as error:
        raise _invalid(
            Violation("", "A value looks like a date or a number, and is none. Put it in quotes.")
        ) from error
    except yaml.YAMLError as error:
        # Not the error's own text, which quotes the line, and so perhaps a key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else ". Save it as UTF-8"
        raise _invalid(Violation("", f"It cannot be read as YAML{where}.")) from error


def read_definition(content: bytes) -> Definition:
    try:
        definition = Definition.model_validate(tree_of(content))
    except ValidationError as error:
        found = (
            Violation(JsonPointer.from_parts(each["loc"]).path, f"{each['msg'].removeprefix('Value error, ')}.")
            for each in error.errors()
        )
        raise _invalid(*found) from error
    if contradictions := [Violation(*each) for each in contradictions_in(definition)]:
        raise _invalid(*contradictions)
    return definition


def content_of(tree: Any) -> bytes:
    # Through JSON, so that no part is shared and becomes an alias.
    unshared = json.loads(json.dumps(tree))
    return yaml.safe_dump(unshared, sort_keys=False, default_flow_style=None, width=120, encoding="utf-8")


def template(name: str) -> bytes:
    if name not in TEMPLATES:
        raise InvalidArgument(f"There is no template {name[:80]!r}. Choose among {', '.join(TEMPLATES)}.")
    return (files(__package__) / "templates" / f"{name}.yaml").read_bytes()


def _invalid(*violations: Violation) -> InvalidDocument:
    first = violations[0]
    message = f"The definition is not valid{f' at {first.pointer}' if first.pointer else ''}: {first.description}"
    return InvalidDocument(message, violations, problem_count=str(len(violations)))


# For a definition that is read again and again.
parse_definition = lru_cache(maxsize=256)(read_definition)
