"""`lease ...`."""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Optional

import typer

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.cli import wording
from bedkeeper.cli.bed_status import show_ending
from bedkeeper.cli.booking import For, show_change
from bedkeeper.cli.booking_options import Note, Progress, Wait, exit_on_termination
from bedkeeper.cli.options import Json, LeaseName, Limit, RequestId, connected, group
from bedkeeper.cli.output import clock, details, print_json, say, some, table, warn, when
from bedkeeper.contract import keys
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.lease_words import event_words, labels_in_words
from bedkeeper.errors import InvalidArgument, ManifestChanged

app = group("See, share, hand over and end leases.")

OfBed = Annotated[str, typer.Argument(metavar="BED", help="Only this bed's devices.", show_default=False)]
Prefix = Annotated[str, typer.Option(metavar="KEY", help="Only keys that start like this.", show_default=False)]
Colleague = Annotated[str, typer.Option("--with", metavar="USER", help="The colleague.")]
OfUser = Annotated[str, typer.Option("--user", metavar="NAME", help="Only this user's.", show_default=False)]


@app.command("list")
def list_leases(
    bed: OfBed = "",
    prefix: Prefix = "",
    user: OfUser = "",
    mine: Annotated[bool, typer.Option("--mine", help="Only your own.")] = False,
    shared: Annotated[bool, typer.Option("--shared", help="Only your own, and those shared with you.")] = False,
    as_json: Json = False,
) -> None:
    """List the leases that have not ended."""
    with connected() as lab:
        leases = list(
            lab.leases.live(mine=mine or shared, with_shared=shared, holder=user, key_prefix=_prefix(bed, prefix))
        )
    if as_json:
        print_json({"leases": leases})
        return
    table(
        ("lease", "on", "holder", "term", "note"),
        [
            (
                each.lease_id,
                wording.subject(each),
                person_words(each.holder, each.acted_by),
                wording.lease_status(each),
                each.note,
            )
            for each in leases
        ],
        if_empty="No leases.",
    )


@app.command()
def show(lease: LeaseName, as_json: Json = False) -> None:
    """Show one lease with all its keys."""
    with connected() as lab:
        found = lab.leases.get(lease, mine=False)
    show_change(found, as_json=as_json)
    if not as_json:
        listed = (("lease", found.lease_id), ("run", found.run_id), ("since", when(found.granted_at)))
        details(*listed, ("note", found.note), ("station", found.station), *(("key", key) for key in found.keys))


@app.command()
def history(
    bed: OfBed = "",
    prefix: Prefix = "",
    key: Annotated[str, typer.Option("--key", metavar="KEY", help="Only this key.", show_default=False)] = "",
    user: OfUser = "",
    since: Annotated[Optional[str], typer.Option(metavar="DURATION", help="How far back to look, such as 7d.")] = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List what happened, newest first."""
    with connected() as lab:
        events = list(
            islice(lab.leases.history(key=key, key_prefix=_prefix(bed, prefix), user=user, within=since), limit)
        )
    if as_json:
        leases = {event.lease.lease_id: event.lease for event in reversed(events) if event.HasField("lease")}
        print_json({"events": events, "leases": list(reversed(leases.values()))})
        return
    table(("time", "on", "holder", "event", "lease"), map(_event_row, events), if_empty="No events.")


@app.command()
def lock(
    names: Annotated[list[str], typer.Argument(metavar="NAME...")],
    duration: For = None,
    wait: Wait = None,
    note: Note = "",
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Book things that are not in the manifest, such as licences."""
    exit_on_termination()
    with connected() as lab:
        lease = lab.leases.lock(
            *names, duration=duration, wait=wait, on_wait=Progress(), note=note, request_id=request_id
        )
    show_change(lease, as_json=as_json)


@app.command()
def watch(
    bed: OfBed = "",
    prefix: Prefix = "",
    after: Annotated[
        Optional[int],
        typer.Option(min=0, max=2**63, metavar="SEQUENCE", help="Go on from this event, and not from now."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print events as they happen, until Ctrl-C."""

    def started(sequence: int) -> None:
        warn(f"Watching for events after number {sequence}.")

    with connected() as lab:
        for event in lab.leases.watch(key_prefix=_prefix(bed, prefix), after=after, on_start=started):
            if as_json:
                print_json(event, indent=None)
            else:
                say("  ".join(filter(None, (str(event.sequence), *_event_row(event)))))


@app.command()
def queue(as_json: Json = False) -> None:
    """List who is waiting, in the order of service."""
    with connected() as lab:
        waiters = list(lab.leases.queue())
    if as_json:
        print_json({"waiters": waiters})
    else:
        wording.queue_table(waiters, if_empty="Nobody is waiting.")


@app.command()
def checkpoint(
    lease: LeaseName,
    wait: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait to resume.")] = "8h",
) -> None:
    """For scripts, between steps: fail if the lease is lost, and let maintenance go first if it is asking."""
    from bedkeeper.contexts import read_context, replace_context

    exit_on_termination()
    path, booking = Path(os.environ.get("BEDKEEPER_CONTEXT", "")), None
    with connected() as lab:
        found = lab.leases.get(lease)
        with suppress(InvalidArgument):  # There is no context file.
            booking = own if (own := read_context(path)).lease_id == found.lease_id else None
        try:
            granted = lab.leases.checkpoint(found, wait=wait)
        except ManifestChanged:
            if booking:  # What it says of the bed is no longer true.
                path.unlink(missing_ok=True)
            raise
    if booking and granted is not None:
        booking.granted = granted
        replace_context(booking, path)


@app.command("yield")
def give_way(lease: LeaseName, as_json: Json = False) -> None:
    """Let the maintenance that is asking go first. A booking resumes afterwards, and a running `exec` is stopped."""
    with connected() as lab:
        found = lab.leases.give_way(lease)
        if found.HasField("ending"):
            show_ending(lab, found, as_json=as_json)
            return
    if as_json:
        show_change(found, as_json=True)
    elif found.state == api.LEASE_STATE_SUSPENDED:
        say(f"Yielded {wording.subject(found)}. Do not touch it until `bedkeeper lease list --mine` shows it resumed.")
    else:
        say(f"Nobody is asking for {wording.subject(found)}, so it is still yours.")


@app.command()
def transfer(
    lease: LeaseName,
    to: Annotated[str, typer.Option(metavar="USER", help="The new holder.")],
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Hand your booking to another user, with no free gap."""
    with connected() as lab:
        show_change(lab.leases.transfer(lease, to, request_id=request_id), as_json=as_json)


@app.command()
def share(lease: LeaseName, user: Colleague, request_id: RequestId = "", as_json: Json = False) -> None:
    """Let a colleague log in, command instruments, and run and read jobs, in their own name."""
    with connected() as lab:
        show_change(lab.leases.share(lease, user, request_id=request_id), as_json=as_json)


@app.command()
def unshare(lease: LeaseName, user: Colleague, request_id: RequestId = "", as_json: Json = False) -> None:
    """End a colleague's share: their sessions are cut, and their job is cancelled."""
    with connected() as lab:
        show_change(lab.leases.unshare(lease, user, request_id=request_id), as_json=as_json)


@app.command()
def release(
    lease: LeaseName,
    force: Annotated[bool, typer.Option("--force", help="End anyone's lease. For admins.")] = False,
    reason: Annotated[
        str, typer.Option(metavar="R", help="Recorded, and shown to the holder.", show_default=False)
    ] = "",
    as_json: Json = False,
) -> None:
    """End a lease: your own or, with --force, anyone's."""
    if reason and not force:
        raise InvalidArgument("Only a forced release records a reason. Add --force, or leave --reason out.")
    with connected() as lab:
        show_ending(lab, lab.leases.force_release(lease, reason) if force else lab.release(lease), as_json=as_json)


@app.command()
def audit(
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Replace what differs with what the events give.")] = False,
    as_json: Json = False,
) -> None:
    """Check the lease tables against their events. For admins."""
    with connected() as lab:
        found = lab.leases.audit(rebuild=rebuild)
    differences = [*found.differing_keys, *found.differing_lease_ids]
    if as_json:
        print_json(found)
    else:
        rows = [(each, "rebuilt" if rebuild else "differs") for each in differences]
        table(("key or lease", "state"), rows, if_empty="The lease tables equal what their events give.")
    raise typer.Exit(1 if differences and not rebuild else 0)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="At least 7d.")], as_json: Json = False
) -> None:
    """Delete old history. For admins."""
    with connected() as lab:
        deleted = lab.leases.prune(older_than)
    if as_json:
        print_json({"events_deleted": deleted})
    else:
        say(f"Deleted {deleted:,} events.")


def _prefix(bed: str, prefix: str) -> str:
    if bed and prefix:
        raise InvalidArgument("Give a bed or --prefix, not both.")
    return keys.bed_prefix(bed) if bed else prefix


def _event_row(event: api.Event) -> tuple[str, ...]:
    return (
        clock(event.at),
        labels_in_words(event.lease) or some(event.keys),
        event.lease.holder,
        event_words(event),
        event.lease.lease_id,
    )
