"""A file as a tree of dicts, lists and text, and its limits. No scalar is converted: 10.10 never becomes 10.1."""

from typing import Any, TypeAlias

from bedkeeper.contract.limits import MAX_BEDS, MAX_DOCUMENT_BYTES
from bedkeeper.errors import LimitExceeded
from bedkeeper_inventory.manifest.report import Report, child_pointer, quoted

MAX_DEPTH = 32

Tree: TypeAlias = dict[str, "Tree"] | list["Tree"] | str | None


class Unquoted(str):
    """A scalar that was not in quotes, and that other readers may take for a number, a boolean or null."""

    __slots__ = ()


def require_size(content: bytes) -> None:
    if len(content) > MAX_DOCUMENT_BYTES:
        raise LimitExceeded(f"The file has {len(content):,} bytes, and the limit is 32 MiB. Make it smaller.")


def too_deep() -> LimitExceeded:
    return LimitExceeded(f"The file is nested more than {MAX_DEPTH} deep, which is the limit. Flatten it.")


def require_length(items: list[Any], path: list[str | int]) -> None:
    if len(items) > MAX_BEDS and len(path) == 1 and str(path[0]).strip().lower() == "beds":
        raise LimitExceeded(f"The file has more than {MAX_BEDS:,} beds, which is the limit. Split the lab.")


def _pointer(path: list[str | int]) -> str:
    return "".join(child_pointer("", step) for step in path)


def repeated(key: str, path: list[str | int], report: Report) -> None:
    report.error(_pointer([*path, key]), f"The key {quoted(key)} is repeated.", "Keep one of them.")
