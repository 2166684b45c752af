"""The names of documents, and references to their versions."""

import re

from bedkeeper.contract.keys import fold
from bedkeeper.errors import InvalidArgument
from bedkeeper_inventory.manifest.report import quoted

MANIFEST = "beds"
POLICY = "policy"
_NAME = re.compile(r"\w[\w.-]{0,127}")
_DIGEST_START = re.compile("[0-9a-f]{12,64}")


def document_name(typed: str) -> str:
    name = fold(typed).removeprefix("doc:")
    if not _NAME.fullmatch(name):
        raise InvalidArgument(f"{quoted(typed)} is not a document name. Use up to 128 letters, digits and . _ -")
    return name


def digest_start(typed: str) -> str:
    digest = typed.strip().lower().removeprefix("sha256:")
    if not _DIGEST_START.fullmatch(digest):
        raise InvalidArgument(f"{quoted(typed)} is not a digest. Give at least its first 12 hexadecimal digits.")
    return digest


def split_reference(typed: str) -> tuple[str, str]:
    """The name, and the start of the digest if it has one."""
    name, fixed, digest = typed.partition("@")
    return document_name(name), digest_start(digest) if fixed else ""
