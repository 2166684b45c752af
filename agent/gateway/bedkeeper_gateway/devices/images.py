"""Copies an image to a device over SFTP, and checks it there."""

import hashlib
import re
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from io import BufferedIOBase
from typing import cast

import asyncssh

from bedkeeper.contract.images import IMAGE_PART_BYTES
from bedkeeper_gateway.devices.login import DeviceLogin, connect
from bedkeeper_gateway.devices.ssh import logged_in
from bedkeeper_gateway.server.refusals import Refusal, Stage

# Unlike /tmp, it is on disk and outlasts a reboot.
TEMPORARY_FOLDER = "/var/tmp"
_OUR_FILE = re.compile(r"bedkeeper-[0-9a-f]{12}-[\w.+-]*")


@dataclass(frozen=True)
class Image:
    content: BufferedIOBase
    digest: str
    size: int
    # On each device.
    path: str
    # Otherwise it stays, as the device may boot from it.
    is_temporary: bool


def path_on_device(folder: str, digest: str, name: str) -> str:
    """It keeps the name's ending, which installers go by, and nothing that a command line would interpret."""
    plain = re.sub(r"[^A-Za-z0-9._+-]", "_", name)[-80:]
    return f"{folder}{'' if folder.endswith(('/', ':')) else '/'}bedkeeper-{digest[:12]}-{plain}"


async def deliver(name: str, login: DeviceLogin, image: Image) -> str:
    """Says how it was checked. Raises Refusal unless the device has the whole image at its path."""
    draft = f"{image.path}.part"
    try:
        async with _sftp_to(name, login) as sftp:
            if image.is_temporary:
                await _remove_leftovers(sftp)
            elif await sftp.exists(image.path):
                # It is never written over, as the device may boot from it.
                wrong = f"{name} has {image.path} already, with another SHA-256. Delete it there, and try again."
                return await _check(name, login, sftp, image.path, image.digest, wrong)
            try:
                await _write(name, sftp, image, draft)
                wrong = f"The image was damaged on its way to {name}: its copy there has another SHA-256."
                checked = await _check(name, login, sftp, draft, image.digest, wrong)
                await sftp.rename(draft, image.path)
            finally:
                with suppress(OSError, asyncssh.Error):
                    await sftp.remove(draft)
            return checked
    except asyncssh.ChannelOpenError as error:
        raise Refusal(Stage.DEVICE, f"{name} offers no SFTP, which an image is copied with.") from error
    except (OSError, asyncssh.Error) as error:
        raise Refusal(Stage.DEVICE, f"The image could not be copied to {image.path} on {name}: {error}.") from error


async def remove(name: str, login: DeviceLogin, image: Image) -> None:
    """If this fails, the next image's delivery removes it."""
    with suppress(OSError, asyncssh.Error, Refusal):
        async with _sftp_to(name, login) as sftp:
            await sftp.remove(image.path)


@asynccontextmanager
async def _sftp_to(name: str, login: DeviceLogin) -> AsyncIterator[asyncssh.SFTPClient]:
    async with await connect(name, login) as connection, connection.start_sftp_client() as sftp:
        yield sftp


async def _remove_leftovers(sftp: asyncssh.SFTPClient) -> None:
    for each in filter(_OUR_FILE.fullmatch, await sftp.listdir(TEMPORARY_FOLDER)):
        with suppress(asyncssh.SFTPError):
            await sftp.remove(f"{TEMPORARY_FOLDER}/{each}")


async def _write(name: str, sftp: asyncssh.SFTPClient, image: Image, path: str) -> None:
    image.content.seek(0)
    async with sftp.open(path, "wb") as file:
        await _require_room(name, sftp, image, path, image.size)
        try:
            while part := image.content.read(IMAGE_PART_BYTES):
                await file.write(part)
        except asyncssh.SFTPError:
            # OpenSSH says only "Failure" for a full disk.
            await _require_room(name, sftp, image, path, IMAGE_PART_BYTES)
            raise


async def _require_room(name: str, sftp: asyncssh.SFTPClient, image: Image, path: str, needed: int) -> None:
    with suppress(asyncssh.SFTPError):  # Asking is an extension of OpenSSH's.
        disk = await sftp.statvfs(path)
        if disk.blocks and (free := disk.bavail * disk.frsize) < needed:
            raise Refusal(
                Stage.DEVICE,
                f"The disk of {name} is too full for {image.path}: it has {free:,} bytes free, and the image has "
                f"{image.size:,}.",
            )


async def _check(
    name: str, login: DeviceLogin, sftp: asyncssh.SFTPClient, path: str, digest: str, if_wrong: str
) -> str:
    if login.get("platform") == "linux":
        async with logged_in(name, login) as device:
            reply = await device.ask(f"sha256sum < {shlex.quote(path)}", timeout=None)
        if reply.is_error:
            raise Refusal(Stage.DEVICE, f"{name} could not compute the image's digest: {reply.output.strip()[:200]}.")
        is_whole, how = digest in reply.output, f"{name} computed its SHA-256"
    else:
        found = hashlib.sha256()
        async with sftp.open(path, "rb") as file:
            while part := await file.read(IMAGE_PART_BYTES):
                found.update(cast("bytes", part))
        is_whole, how = found.hexdigest() == digest, f"It was read back from {name} to compute its SHA-256"
    if not is_whole:
        raise Refusal(Stage.DEVICE, if_wrong)
    return f"{how}, which is right."
