"""Between trees and files in JSON or YAML."""

import json
import re
from dataclasses import dataclass

import yaml

from bedkeeper_inventory.manifest import typed_secrets, unicode_spaces
from bedkeeper_inventory.manifest.report import Report, quoted
from bedkeeper_inventory.manifest.trees import (
    MAX_DEPTH,
    Tree,
    Unquoted,
    repeated,
    require_length,
    require_size,
    too_deep,
)
from bedkeeper_inventory.manifest.yaml_editing import edit_yaml
from bedkeeper_inventory.manifest.yaml_trees import read_yaml, write_yaml


@dataclass(frozen=True)
class Parsed:
    tree: Tree
    is_json: bool


def parse(content: bytes, report: Report) -> Parsed | None:
    """None if the file is neither JSON nor YAML, which the report then says."""
    require_size(content)
    try:
        # YAML readers refuse some JSON, such as an escaped surrogate pair.
        pairs = json.loads(
            content, object_pairs_hook=tuple, parse_int=Unquoted, parse_float=Unquoted, parse_constant=Unquoted
        )
    except RecursionError as error:
        raise too_deep() from error
    except ValueError:
        return _parse_yaml(content, report)
    return Parsed(_from_json(pairs, [], report), is_json=True)


def dump(parsed: Parsed, replaced: bytes | None, report: Report) -> bytes:
    """YAML keeps the comments and layout of the file that it replaces."""
    if parsed.is_json:
        return json.dumps(_to_json(parsed.tree), indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    return edit_yaml(replaced, parsed.tree, report) if replaced else write_yaml(parsed.tree)


def _parse_yaml(content: bytes, report: Report) -> Parsed | None:
    earlier = len(report.problems)
    try:
        return Parsed(read_yaml(content, report), is_json=False)
    except yaml.MarkedYAMLError as error:
        del report.problems[earlier:]
        mark = error.problem_mark
        lines = content.decode(json.detect_encoding(content), "replace").splitlines()
        if mark and unicode_spaces.check_lines(lines[: mark.line + 1], report):
            return None
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        # Quoted, the line shows a tab that an editor hides.
        shown = f" ({quoted(line)})" if mark and (line := "".join(lines[mark.line : mark.line + 1]).rstrip()) else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if mark and typed_secrets.may_hold_a_secret(line):
            shown, cause = "", re.sub(r" \*\S+", "", cause)  # A password that starts with * is taken for an alias.
        fix = "Check the brackets, quotes and indentation there and just above; indent with spaces."
        report.error("", f"It is not JSON or YAML{where}{shown}: {cause}.", fix)
    except yaml.reader.ReaderError as error:
        report.error("", f"It is not UTF-8 text at byte {error.position}: {error.reason}.", "Save it as UTF-8.")
    return None


def _from_json(value: object, path: list[str | int], report: Report) -> Tree:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return Unquoted(json.dumps(value))
    if len(path) >= MAX_DEPTH:
        raise too_deep()
    if isinstance(value, list):
        require_length(value, path)
        return [_from_json(item, [*path, index], report) for index, item in enumerate(value)]
    assert isinstance(value, tuple)
    mapping: dict[str, Tree] = {}
    for key, item in value:
        if key in mapping:
            repeated(key, path, report)
        mapping.setdefault(key, _from_json(item, [*path, key], report))
    return mapping


def _to_json(tree: Tree) -> object:
    if isinstance(tree, dict):
        return {key: _to_json(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_to_json(item) for item in tree]
    if isinstance(tree, Unquoted):
        try:
            # A number that would come out in another spelling stays text.
            return value if json.dumps(value := json.loads(tree)) == tree else tree
        except ValueError:
            return tree
    return tree
