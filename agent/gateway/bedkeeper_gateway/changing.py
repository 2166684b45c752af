"""The command of a change: copies its image to each device, sends each its commands, and waits for any reboot."""

import asyncio
import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

from bedkeeper.contract.durations import format_duration
from bedkeeper_gateway.devices import images
from bedkeeper_gateway.devices.images import Image
from bedkeeper_gateway.devices.login import DeviceLogin
from bedkeeper_gateway.devices.rebooting import (
    POLL_INTERVAL_S,
    REBOOT_DESPITE_FAILURE_WITHIN,
    RebootWatch,
    Seen,
    boot_id,
)
from bedkeeper_gateway.devices.ssh import Session, logged_in
from bedkeeper_gateway.server.refusals import Refusal
from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_gateway.tasks.spec_and_status import ChangePlan

# Every device took every command; a device refused one, or could not be logged in to; a command was not answered, or
# its reboot may be still to come; a device went down for its reboot, and cannot be logged in to since.
APPLIED, REFUSED, UNANSWERED, NOT_BACK = 0, 1, 2, 3
_LONGEST_QUOTE = 200


class _Failed(Exception):
    def __init__(self, code: int, problem: str) -> None:
        super().__init__(problem)
        self.code = code


async def apply(
    logins: dict[str, DeviceLogin],
    commands: list[str],
    image: Image | None = None,
    reboot_wait: timedelta | None = None,
    on_problem: Callable[[str], object] = lambda _: None,
) -> int:
    """With `reboot_wait`, the last command reboots the device."""
    code = APPLIED
    try:
        if image:
            await _deliver(logins, image)
        for name, login in logins.items():
            await _change(name, login, commands, image, reboot_wait)
    except _Failed as failure:
        code = failure.code
        print(failure, flush=True)
        on_problem(str(failure))
    # After any other end, an installer may still be reading it.
    if image and image.is_temporary and code in (APPLIED, REFUSED):
        await asyncio.gather(*(images.remove(name, login, image) for name, login in logins.items()))
    return code


async def _deliver(logins: dict[str, DeviceLogin], image: Image) -> None:
    """To all of the devices first, so that one with a full disk does not leave the bed half changed."""
    if hashlib.file_digest(image.content, "sha256").hexdigest() != image.digest:
        raise _Failed(REFUSED, "The image was damaged on its way to the lab host. No command was sent.")
    for name, login in logins.items():
        print(f"Copying the image to {image.path} on {name}.", flush=True)
        try:
            print(await images.deliver(name, login, image), flush=True)
        except Refusal as failure:
            raise _Failed(REFUSED, f"{failure} No command was sent.") from failure


async def _change(
    name: str, login: DeviceLogin, commands: list[str], image: Image | None, reboot_wait: timedelta | None
) -> None:
    rejection = None
    try:
        async with logged_in(name, login) as device:
            boot_before = await boot_id(device) if reboot_wait else ""
            for command in commands[:-1] if reboot_wait else commands:
                await _send(device, command, image)
            if not reboot_wait:
                return
            device.expect_reboot()
            try:
                with suppress(Refusal):  # The reboot has cut the session.
                    await _send(device, commands[-1], image)
            except _Failed as failure:
                rejection = failure
            await asyncio.sleep(POLL_INTERVAL_S)  # Hanging up at once could stop what the command has begun.
    except Refusal as failure:
        raise _Failed(UNANSWERED if failure.reached_device else REFUSED, str(failure)) from failure
    watch = RebootWatch(name, login, boot_before, lambda: print(f"{name} has gone down.", flush=True))
    if rejection and await watch.wait(REBOOT_DESPITE_FAILURE_WITHIN) is Seen.NOT_DOWN_YET:
        raise rejection
    await _await_return(name, watch, reboot_wait)
    if rejection:
        raise rejection


async def _send(device: Session, command: str, image: Image | None) -> None:
    print(f"{device.name}> {command}", flush=True)
    reply = await device.ask(command, timeout=None)
    print(reply.output.rstrip(), flush=True)
    if reply.is_error:
        # The log has the rest. A line is left out whole, since a cut secret would escape the mask.
        said = [line.strip() for line in reply.output.splitlines() if 0 < len(line.strip()) <= _LONGEST_QUOTE][-3:]
        what = (
            f"The image reached {device.name} whole, and its installer rejected it"
            if image and image.path in command
            else f"{device.name} rejected that command"
        )
        raise _Failed(REFUSED, f"{what}, so nothing more was sent. `{command}` said: {' / '.join(said) or 'nothing'}")


async def _await_return(name: str, watch: RebootWatch, reboot_wait: timedelta) -> None:
    wait = format_duration(reboot_wait, parts=2)
    print(f"Waiting up to {wait} for {name} to reboot.", flush=True)
    if (seen := await watch.wait(reboot_wait)) is not Seen.BACK:
        raise _Failed(UNANSWERED if seen is Seen.NOT_DOWN_YET else NOT_BACK, watch.why_not_back(reboot_wait))
    print(f"{name} is back.", flush=True)


def _main(files: TaskFiles) -> int:
    plan, image = ChangePlan(**json.loads(files.change_plan.read_bytes())), None
    with ExitStack() as stack:
        if plan.image_digest:
            content = stack.enter_context(files.image.open("rb"))
            files.image.unlink()  # So that its space is freed however this process ends.
            size = os.fstat(content.fileno()).st_size
            image = Image(content, plan.image_digest, size, plan.image_path, plan.is_image_temporary)
        logins, reboot_wait = json.loads(files.logins.read_bytes()), timedelta(seconds=plan.reboot_wait_s) or None
        return asyncio.run(apply(logins, plan.commands, image, reboot_wait, files.problem.write_text))


if __name__ == "__main__":
    code = UNANSWERED
    try:
        code = _main(TaskFiles(*map(Path, sys.argv[1:])))
    finally:  # A crash would exit with 1, which says that the outcome is known.
        sys.exit(code)
