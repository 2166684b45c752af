"""A bundle for the demo lab. It runs on the agent's host, and logs in to a simulated load balancer."""

import asyncio

import asyncssh
import pytest

from bedkeeper import Booking, Login


def ask(login: Login, command: str) -> str:
    pinned = [asyncssh.import_public_key(login.host_key)]

    async def run() -> str:
        async with asyncssh.connect(
            login.host,
            login.port,
            username=login.username,
            password=login.password,
            known_hosts=(pinned, [], []),
            client_keys=None,
        ) as connection:
            return str((await connection.run(command, check=True)).stdout)

    return asyncio.run(run())


def test_the_listener_is_up(bed: Booking) -> None:
    listener = bed.facts.listeners[0]
    assert listener.address in ask(bed.login(listener.device), "show ip address")


def test_a_virtual_address_can_be_added(bed: Booking) -> None:
    if not bed.addresses:
        pytest.skip("Book an address with --addresses 1.")
    address = f"{bed.addresses[0]}/{bed.granted.addresses[0].prefix_length}"
    ask(bed.login("lb0"), f"ip address add {address}")
    try:
        assert address in ask(bed.login("lb0"), "show ip address")
    finally:
        ask(bed.login("lb0"), f"ip address remove {address}")
