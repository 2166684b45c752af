"""The digest by which the client and the hub name a file's content."""

import hashlib
from collections.abc import Callable
from typing import BinaryIO

_PIECE_BYTES = 1 << 18


def sha256_of(file: BinaryIO, between_pieces: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256()
    while piece := file.read(_PIECE_BYTES):
        digest.update(piece)
        between_pieces()
    return digest.hexdigest()
