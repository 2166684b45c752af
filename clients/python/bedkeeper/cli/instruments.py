"""`instrument ...`."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from bedkeeper.api.broker.v1.broker_service_pb2 import Operation
from bedkeeper.api.leases.v1.lease_pb2 import TERM_BOOKING, Purpose
from bedkeeper.cli.options import Json, Limit, RequestId, connected, group
from bedkeeper.cli.output import clock, print_json, say, table
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.enums import word_for

if TYPE_CHECKING:
    from bedkeeper.client import Client
    from bedkeeper.resources.instruments import Instrument

app = group("Send commands to instruments through their broker.")

Device = Annotated[
    str, typer.Argument(metavar="BED/DEVICE", help="Or shared/DEVICE; with /CHANNEL if there is a choice.")
]
Text = Annotated[str, typer.Argument(metavar="COMMAND", help="One line. On CAN, ID#DATA in hex.")]
Lease = Annotated[
    Optional[str],
    typer.Option("--lease", metavar="LEASE", envvar="BEDKEEPER_LEASE", help="By default, your booking of the device."),
]
Idempotent = Annotated[bool, typer.Option("--idempotent", help="Sending it twice does no harm, so it may be retried.")]
Station = Annotated[str, typer.Option(metavar="NAME", help="For the log.", show_default=False)]


@app.command()
def query(
    device: Device,
    command: Text,
    lease: Lease = None,
    idempotent: Idempotent = False,
    timeout: Annotated[Optional[str], typer.Option(metavar="DURATION", help="For the reply. [default: 5s]")] = None,
    output: Annotated[
        Optional[typer.FileBinaryWrite],
        typer.Option(metavar="FILE", lazy=True, help="Save the reply as bytes: of a binary block, only its data."),
    ] = None,
    station: Station = "",
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Send a command, and print its reply."""
    with connected() as lab:
        instrument = _instrument(lab, device, lease, station)
        if output:
            data = instrument.query_bytes(command, idempotent=idempotent, timeout=timeout, request_id=request_id)
            output.write(data)
            if as_json:
                print_json({"device": device, "bytes": len(data)})
            return
        reply = instrument.query(command, idempotent=idempotent, timeout=timeout, request_id=request_id)
    if as_json:
        print_json({"device": device, "reply": reply})
    else:
        say(reply)


@app.command()
def write(
    device: Device,
    command: Text,
    lease: Lease = None,
    idempotent: Idempotent = False,
    station: Station = "",
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Send a command that is no query."""
    with connected() as lab:
        reply = _instrument(lab, device, lease, station).write(command, idempotent=idempotent, request_id=request_id)
    if as_json:
        print_json({"device": device, "sent": True} | ({"reply": reply} if reply else {}))
    elif reply:
        say(reply)


@app.command()
def log(device: Device, limit: Limit = 50, as_json: Json = False) -> None:
    """List who sent what, newest first. An admin sees everyone's."""
    with connected() as lab:
        operations = list(islice(lab.instrument(device).operations(), limit))
    if as_json:
        print_json({"operations": operations})
    else:
        headers = ("time", "user", "station", "for", "commands", "trouble", "lease")
        table(headers, map(_row, operations), if_empty="Nothing has been sent.")


def _instrument(lab: "Client", device: str, lease: Optional[str], station: str) -> "Instrument":
    if lease is None:
        # Never a heartbeat lease, which is another process's.
        key = lab.locate(device).key
        mine = (
            each
            for each in lab.leases.live(mine=True, with_shared=True, key_prefix=key)
            if each.term == TERM_BOOKING and each.run_id
        )
        lease = next((each.lease_id for each in mine if key in each.keys), None)
    return lab.instrument(device, lease, station=station)


def _row(sent: Operation) -> tuple[str, ...]:
    trouble = sent.trouble or ("" if sent.completed else "not known to have completed")
    purpose = word_for(Purpose, sent.purpose) if sent.purpose else ""
    who = person_words(sent.user, sent.acted_by)
    return clock(sent.at), who, sent.station, purpose, " | ".join(sent.commands), trouble, sent.lease_id
