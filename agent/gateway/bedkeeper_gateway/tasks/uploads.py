"""A bundle that comes in parts, ahead of its submit, so that it is never in memory whole."""

import os
import shutil

from bedkeeper.contract.bundles import MAX_PACKED
from bedkeeper_gateway.server.arguments import Upload
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage
from bedkeeper_gateway.state_directory import StateDirectory


def store_part(state_dir: StateDirectory, asked: Upload) -> Answer:
    """For the lease's holder. Safe to repeat. Only one upload is kept, and its submit checks the digest."""
    path, end = state_dir.uploads / asked.bundle_sha256, asked.offset + len(asked.part_b64)
    if end > MAX_PACKED:
        raise Refusal(Stage.PRECHECK, f"The payload is over {MAX_PACKED // 2**20} MiB.")
    try:
        if not asked.offset:
            shutil.rmtree(state_dir.uploads, ignore_errors=True)
            state_dir.uploads.mkdir(0o700, exist_ok=True)
        elif not path.exists() or path.stat().st_size < asked.offset:
            raise Refusal(Stage.PRECHECK, "The parts before this one are missing. Start again from offset 0.")
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(asked.offset)
            file.write(asked.part_b64)
    except OSError as error:
        raise Refusal(Stage.STAGING, f"The part could not be stored: {error.strerror}.") from error
    return {"size": end}
