"""Keeps users' images in the hub's folder for jobs' files, since gigabytes do not belong in PostgreSQL.

Each user has a folder, so that knowing a digest is not enough to install or spoil someone else's image.
"""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PutImagePartRequest
from bedkeeper.contract.digests import is_sha256
from bedkeeper.contract.images import IMAGE_PART_BYTES, require_image_size
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.database import Database
from bedkeeper_dispatch.files.folder import open_for_writing, sync, write_at

UNUSED_IMAGES_LAST = timedelta(days=1)
_IS_OF_AN_OPEN_JOB = "SELECT EXISTS (SELECT FROM dispatch.jobs WHERE is_open AND position($1::bytea IN record) > 0)"


class ImageFolder:
    """Its methods block, except the chore."""

    def __init__(self, files_folder: Path | None) -> None:
        self._root = files_folder and files_folder / "images"

    def renew(self, owner: str, digest: str) -> int:
        """Counts as a use of the image. Gives its size, or 0 if the owner has no such image."""
        path = self._path(owner, digest)
        try:
            os.utime(path)
            return path.stat().st_size
        except FileNotFoundError:
            return 0

    def put_part(self, owner: str, part: PutImagePartRequest) -> bool:
        """True once the whole image is stored."""
        require_image_size(part.size)
        path, size = self._path(owner, part.digest), len(part.content)
        if part.offset % IMAGE_PART_BYTES or not size or size != min(IMAGE_PART_BYTES, part.size - part.offset):
            raise InvalidArgument("A part starts at a multiple of 4 MiB, and has 4 MiB or all that is left.")
        draft = path.with_suffix(".part")
        try:
            if part.offset and draft.stat().st_size < part.offset:
                raise FileNotFoundError
            for folder in reversed(path.parents[:3]):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            with open_for_writing(draft) as file:
                write_at(file, part.offset, part.content)
            if part.offset + size < part.size:
                return False
            _accept(draft, path)
        except FileNotFoundError:
            if not path.exists():  # The owner may be sending the same image twice at once.
                raise InvalidArgument("The parts before this one are missing. Send them in order.") from None
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise LimitExceeded(f"The hub could not store the image: {error.strerror}. Tell an admin.") from error
        return True

    def read_part(self, owner: str, digest: str, offset: int) -> bytes:
        with self._path(owner, digest).open("rb") as file:
            return os.pread(file.fileno(), IMAGE_PART_BYTES, offset)

    def stored_bytes(self, owner: str) -> int:
        total = 0
        for path in self._folder(owner).glob("*") if self._root else ():
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    async def delete_unused(self, database: Database) -> AsyncIterator[int]:
        for path in await asyncio.to_thread(list, self._root.glob("*/*")) if self._root else ():
            async with database.reading() as connection:
                is_used = await connection.fetchval(_IS_OF_AN_OPEN_JOB, path.name.encode())
            yield await asyncio.to_thread(_renew_or_expire, path, is_used=is_used)

    def _folder(self, owner: str) -> Path:
        if self._root is None:
            raise InvalidArgument("This hub keeps no files, so it takes no image. An admin sets BEDKEEPER_JOB_FILES.")
        return self._root / hashlib.sha256(owner.encode()).hexdigest()[:32]

    def _path(self, owner: str, digest: str) -> Path:
        if not is_sha256(digest):
            raise InvalidArgument("The digest is the image's SHA-256, in lower-case hex.")
        return self._folder(owner) / digest


def _accept(draft: Path, path: Path) -> None:
    with draft.open("rb") as file:
        is_whole = hashlib.file_digest(file, "sha256").hexdigest() == path.name
    if not is_whole:
        draft.unlink()
        raise InvalidArgument(
            "The image was damaged on its way to the hub, or changed while it was read. Nothing was leased."
        )
    sync(draft)
    draft.replace(path)


def _renew_or_expire(path: Path, *, is_used: bool) -> int:
    with suppress(FileNotFoundError):
        if is_used:
            os.utime(path)
        elif path.stat().st_mtime < time.time() - UNUSED_IMAGES_LAST.total_seconds():
            path.unlink()
            return 1
    return 0
