"""The file that BEDKEEPER_CONTEXT names, which tells a test what it was given."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from google.protobuf.json_format import ParseError

from bedkeeper.api.agent.v1.login_service_pb2 import Login
from bedkeeper.api.agent.v1.power_service_pb2 import PowerReading
from bedkeeper.api.inventory.v1.bed_pb2 import Device
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.run_pb2 import Run
from bedkeeper.bookings import Booking
from bedkeeper.contract import logins_file
from bedkeeper.contract.context_format import SCHEMA, context_of
from bedkeeper.contract.json_form import from_json_form
from bedkeeper.errors import BedkeeperError, InvalidArgument
from bedkeeper.transport import remembered_labs


def read_context(path: Path) -> Booking:
    try:
        context = json.loads(path.read_bytes())
        if not isinstance(context, dict) or context.get("schema") != SCHEMA:
            raise ValueError(f"its schema is not {SCHEMA}")
        run = Run(run_id=context.get("run_id", ""))
        from_json_form(context, run.result.booking)
        lease, names = Lease(lease_id=context.get("lease_id", "")), dict(context.get("build_names", {}))
        address = os.getenv("BEDKEEPER_ADDRESS") or remembered_labs.current_address()
        send_power = _send_power if os.getenv("BEDKEEPER_TOKEN") or remembered_labs.is_remembered(address) else None
        return Booking(run, lease, dict(context.get("parameters", {})), names, send_power=send_power)
    except (OSError, ValueError, TypeError, ParseError) as error:
        raise InvalidArgument(
            f"Cannot read the context file {path}: {error}. If it is left over, unset BEDKEEPER_CONTEXT."
        ) from error


def _send_power(lease_id: str, bed: str, device: Device, action: str, request_id: str) -> PowerReading:
    from bedkeeper.client import Client  # Reading a context needs no gRPC.

    with Client() as lab:
        return lab.power(f"{bed}/{device.name}", action, lease_id=lease_id, request_id=request_id)


def exports(booking: Booking, path: Path) -> dict[str, str]:
    """Writes the file, and gives the variables for a command that is to use the booking."""
    path.write_text(_content_of(booking))
    return {
        "BEDKEEPER_BED": booking.bed,
        "BEDKEEPER_BEDS": " ".join(booking.beds),
        "BEDKEEPER_LEASE": booking.lease_id,
        "BEDKEEPER_RUN": booking.run_id,
        "BEDKEEPER_ADDRESSES": " ".join(booking.addresses),
        "BEDKEEPER_CONTEXT": str(path),
    }


def replace_context(booking: Booking, path: Path) -> None:
    """In one step, since a command may be reading the file."""
    new = path.with_name(f".{path.name}.{os.getpid()}")
    new.write_text(_content_of(booking))
    if path.exists():
        shutil.copymode(path, new)
    new.replace(path)


def _content_of(booking: Booking) -> str:
    context = context_of(
        booking.granted,
        lease_id=booking.lease_id,
        run_id=booking.run_id,
        parameters=booking.parameters,
        build_names=booking.build_names,
    )
    return json.dumps(context, indent=2)


def login_agents(booking: Booking) -> list[str]:
    """Those that have a login to a device of the lease."""
    held = [
        device
        for bed in booking.beds
        for device in booking.on(bed).devices
        if set(device.keys) & set(booking.lease.keys)
    ]
    return sorted({device.agent for device in held if device.agent and device.has_ssh})


def login_exports(booking: Booking, folder: Path, warn: Callable[[str], None]) -> dict[str, str]:
    """Writes the logins file, and gives its variable. A command that needs no login runs though an agent is down."""
    if not login_agents(booking) or booking.ask_agent is None:
        return {}
    logins: dict[str, Login] = {}
    to_ask = [(bed, agent) for bed in booking.beds for agent in login_agents(booking.on(bed))]
    for bed, agent in to_ask:
        try:
            for device, login in booking.ask_agent(booking.lease_id, bed, agent, True).items():
                logins[device if bed == booking.bed else f"{bed}/{device}"] = login
        except BedkeeperError as error:
            warn(f"bedkeeper: there are no logins to the devices of {agent}. {error.reason}: {error.message}")
    logins_file.write_logins(path := folder / "logins.json", logins)
    return {logins_file.VARIABLE: str(path)}
