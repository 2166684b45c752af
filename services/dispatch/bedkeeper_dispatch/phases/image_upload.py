"""Sends a change's image to its gateway, ahead of the change."""

import asyncio
import base64

from bedkeeper.contract.images import IMAGE_PART_BYTES
from bedkeeper.errors import InvalidArgument
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent

_PARTS_BETWEEN_SAVES = 16


async def upload_image(claimed: ClaimedJob) -> bool:
    """False if the job was cancelled meanwhile."""
    images, owner, image = claimed.deps.store.images, claimed.job.owner, claimed.job.order.image
    call = claimed.definition.upload_image
    assert call is not None
    claimed.add_step(f"Sending the image, {image.size:,} bytes, to the gateway.")
    for count, offset in enumerate(range(0, image.size, IMAGE_PART_BYTES)):
        if count % _PARTS_BETWEEN_SAVES == 0 and not await claimed.save(unless_cancelled=True):
            return False
        try:
            part = await asyncio.to_thread(images.read_part, owner, image.digest, offset)
        except (FileNotFoundError, InvalidArgument) as error:
            raise NotSent("The hub no longer has its image. Submit it anew.") from error
        except OSError as error:
            raise NotSent(f"The hub cannot read its image: {error.strerror}.") from error
        encoded = base64.b64encode(part).decode()
        reply = await claimed.call_with_retries(call, digest=image.digest, offset=offset, part=encoded)
        if not reply.is_ok:
            raise NotSent(f"The image could not be sent to the gateway. {reply.error}", reply.evidence)
    return True
