"""The command of a change: sends its arguments, in order, to each device in the logins file."""

import asyncio
import json
import os
import sys
from pathlib import Path

from bedkeeper_gateway.devices.login import DeviceLogin
from bedkeeper_gateway.devices.ssh import logged_in
from bedkeeper_gateway.server.refusals import Refusal

# Every device took every command; a device refused one, or could not be logged in to; a command was not answered.
APPLIED, REFUSED, UNANSWERED = 0, 1, 2


async def apply(logins: dict[str, DeviceLogin], commands: list[str]) -> int:
    for name, login in logins.items():
        try:
            async with logged_in(name, login) as device:
                for command in commands:
                    print(f"{name}> {command}", flush=True)
                    reply = await device.ask(command, timeout=None)
                    print(reply.output.rstrip(), flush=True)
                    if reply.is_error:
                        print(f"{name} rejected that command, so nothing more was sent.", flush=True)
                        return REFUSED
        except Refusal as failure:
            print(failure, flush=True)
            return UNANSWERED if failure.reached_device else REFUSED
    return APPLIED


if __name__ == "__main__":
    code = UNANSWERED
    try:
        code = asyncio.run(apply(json.loads(Path(os.environ["BEDKEEPER_LOGINS"]).read_bytes()), sys.argv[1:]))
    finally:  # A crash would exit with 1, which says that the outcome is known.
        sys.exit(code)
