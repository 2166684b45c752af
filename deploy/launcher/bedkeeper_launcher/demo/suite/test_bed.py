"""A bundle for the demo lab. It runs on the gateway's host, and logs in to a simulated load balancer."""

import asyncio
import json
import os
from pathlib import Path

import asyncssh
import pytest

from bedkeeper import Booking


def ask(device: str, command: str) -> str:
    login = json.loads(Path(os.environ["BEDKEEPER_LOGINS"]).read_text())[device]
    pinned = [asyncssh.import_public_key(login.pop("host_key"))]

    async def run() -> str:
        async with asyncssh.connect(**login, known_hosts=(pinned, [], []), client_keys=None) as connection:
            return str((await connection.run(command, check=True)).stdout)

    return asyncio.run(run())


def test_the_listener_is_up(bed: Booking) -> None:
    listener = bed.facts.listeners[0]
    assert listener.address in ask(listener.device, "show ip address")


def test_a_virtual_address_can_be_added(bed: Booking) -> None:
    if not bed.addresses:
        pytest.skip("Book an address with --addresses 1.")
    address = f"{bed.addresses[0]}/{bed.granted.addresses[0].prefix_length}"
    ask("lb0", f"ip address add {address}")
    try:
        assert address in ask("lb0", "show ip address")
    finally:
        ask("lb0", f"ip address remove {address}")
