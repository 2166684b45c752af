"""What the client, the hub and the gateway agree on about an image: a file that a change gets on its devices."""

import re

from bedkeeper.errors import InvalidArgument, LimitExceeded

MAX_IMAGE_BYTES = 16 * 2**30
IMAGE_PART_BYTES = 4 * 2**20
# In a change's commands it stands for the image's path on the device, unless the change has a parameter of this name.
IMAGE_VARIABLE = "image"
# No shell reads anything but a path in it.
IMAGE_FOLDER = re.compile(r"[A-Za-z0-9_/][A-Za-z0-9_./:+-]{0,199}")


def require_image_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise LimitExceeded("The image is over 16 GiB, which is the limit. Nothing was leased.")
    if not size:
        raise InvalidArgument("The image is empty.")
