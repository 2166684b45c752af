"""The digest by which the client and the hub name a file's content."""

import hashlib
import re
from collections.abc import Callable
from typing import BinaryIO

_PIECE_BYTES = 1 << 18


def is_sha256(text: str) -> bool:
    """Whether it is a digest as `sha256_of` writes one."""
    return re.fullmatch("[0-9a-f]{64}", text) is not None


def sha256_of(file: BinaryIO, between_pieces: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256()
    while piece := file.read(_PIECE_BYTES):
        digest.update(piece)
        between_pieces()
    return digest.hexdigest()
