"""A bundle or an image that comes in parts, ahead of its submit, so that it is never in memory whole.

All of it is for the lease's holder, and safe to repeat. Only one upload is kept, and its digest is checked before use.
"""

import os
import shutil

from bedkeeper.contract.bundles import MAX_PACKED
from bedkeeper.contract.images import MAX_IMAGE_BYTES
from bedkeeper_gateway.server.arguments import Upload, UploadImage
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage
from bedkeeper_gateway.state_directory import StateDirectory

# For the journals and the running jobs. A twentieth of a small disk.
_KEPT_FREE = 2**30


def store_bundle_part(state_dir: StateDirectory, asked: Upload) -> Answer:
    return _store_part(state_dir, asked.bundle_sha256, asked.offset, asked.part_b64, MAX_PACKED)


def store_image_part(state_dir: StateDirectory, asked: UploadImage) -> Answer:
    answer = _store_part(state_dir, asked.image_sha256, asked.offset, asked.part_b64, MAX_IMAGE_BYTES)
    disk = shutil.disk_usage(state_dir.uploads)
    if disk.free < min(_KEPT_FREE, disk.total // 20):
        discard(state_dir)
        raise Refusal(Stage.STAGING, "The lab host's disk is too full for the image.")
    return answer


def discard(state_dir: StateDirectory) -> None:
    shutil.rmtree(state_dir.uploads, ignore_errors=True)


def _store_part(state_dir: StateDirectory, digest: str, offset: int, part: bytes, limit: int) -> Answer:
    path, end = state_dir.uploads / digest, offset + len(part)
    if end > limit:
        raise Refusal(Stage.PRECHECK, f"The payload is over {limit // 2**20} MiB.")
    try:
        if not offset:
            discard(state_dir)
            state_dir.uploads.mkdir(0o700, exist_ok=True)
        elif not path.exists() or path.stat().st_size < offset:
            raise Refusal(Stage.PRECHECK, "The parts before this one are missing. Start again from offset 0.")
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(part)
    except OSError as error:
        raise Refusal(Stage.STAGING, f"The part could not be stored: {error.strerror}.") from error
    return {"size": end}
