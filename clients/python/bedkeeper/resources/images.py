"""Sends an image to the hub, a part at a time."""

from datetime import timedelta
from pathlib import Path

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PutImagePartRequest, PutImagePartResponse
from bedkeeper.api.dispatch.v1.job_pb2 import Image
from bedkeeper.contract.digests import sha256_of
from bedkeeper.contract.images import IMAGE_PART_BYTES, require_image_size
from bedkeeper.errors import InvalidArgument
from bedkeeper.transport.cancellation import raise_if_cancelled
from bedkeeper.transport.connection import Connection

# The last part waits for the hub to check the whole.
_PART_TIMEOUT = timedelta(minutes=20)


def upload_image(connection: Connection, path: Path) -> Image:
    name = path.name.encode(errors="replace").decode()
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InvalidArgument(f"The image {name} is not a plain file.")
        require_image_size(size)
        with path.open("rb") as file:
            digest = sha256_of(file, raise_if_cancelled)
            for offset in range(0, size, IMAGE_PART_BYTES):
                file.seek(offset)
                content = file.read(IMAGE_PART_BYTES)
                if len(content) != min(IMAGE_PART_BYTES, size - offset):
                    raise InvalidArgument(f"The image {name} changed while it was read. Nothing was leased.")
                part = PutImagePartRequest(digest=digest, size=size, offset=offset, content=content)
                if connection.call(part, PutImagePartResponse, timeout=_PART_TIMEOUT).is_stored:
                    break
    except OSError as error:
        raise InvalidArgument(f"Cannot read the image {name}: {error.strerror}.") from error
    return Image(digest=digest, size=size, name=name)
