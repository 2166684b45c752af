"""`exec`."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from bedkeeper.api.leases.v1.lease_pb2 import HAND_OVER_POLICY_PREEMPT, LEASE_STATE_SUSPENDED, TERM_BOOKING, Lease
from bedkeeper.api.orchestrator.v1.notice_pb2 import NOTICE_KIND_LEASE_FORCED_OUT, NOTICE_KIND_MAINTENANCE_ASKS
from bedkeeper.cli.booking_options import (
    BookingFlags,
    KeepOnFailure,
    Parameters,
    exit_on_termination,
    parameters_of,
    with_booking_flags,
)
from bedkeeper.cli.options import CommandWithDashes, connected, group
from bedkeeper.cli.output import warn, when
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.errors import InvalidArgument, OutcomeUnknown, Unavailable

if TYPE_CHECKING:
    from bedkeeper.holding.held_bed import HeldBed

top = group()

_NOT_FOUND = 127
# `exec` says these itself, at once.
_SAID_ALREADY = (NOTICE_KIND_MAINTENANCE_ASKS, NOTICE_KIND_LEASE_FORCED_OUT)


@top.command("exec", cls=CommandWithDashes)
@with_booking_flags
def execute(
    context: typer.Context,
    flags: BookingFlags,
    ttl: Annotated[
        Optional[str], typer.Option(metavar="DURATION", help="How long the lease outlives this host. [default: 30s]")
    ] = None,
    no_preempt: Annotated[bool, typer.Option("--no-preempt", help="Make maintenance wait for the command.")] = False,
    keep_on_failure: KeepOnFailure = None,
    needed_for: Annotated[
        Optional[str],
        typer.Option(metavar="DURATION", help="Take only a bed that nobody has reserved within this time."),
    ] = None,
    param: Parameters = None,
) -> None:
    """Hold a bed for as long as a command runs: exec [OPTIONS] [BED]... -- COMMAND..."""
    from bedkeeper.cli.enclosing_lease import borrow_or_hold
    from bedkeeper.cli.guarded_command import start_guardian
    from bedkeeper.contexts import exports, login_exports, replace_context
    from bedkeeper.holding import notices
    from bedkeeper.transport.connection import RESTART_FILE

    command, parameters = context.meta["after_dashes"], parameters_of(param)
    if not command:
        raise InvalidArgument("Put the command after two dashes, as in `bedkeeper exec bed-a -- pytest`.")
    if not (shutil.which(command[0]) or Path(command[0]).exists()):
        warn(f"bedkeeper: {command[0]}: command not found. No bed was booked.")
        raise typer.Exit(_NOT_FOUND)
    exit_on_termination()
    notices.log.addFilter(lambda record: vars(record)["notice"].kind not in _SAID_ALREADY)
    with (
        start_guardian() as guardian,
        tempfile.TemporaryDirectory(prefix="bedkeeper-") as folder,
        connected() as lab,
        borrow_or_hold(
            lab,
            flags,
            ttl=ttl,
            preempt=not no_preempt,
            pid=guardian.pid,
            keep_on_failure=keep_on_failure,
            needed_for=needed_for,
        ) as bed,
    ):
        # Only the command's failure keeps the bed, and no error of this program does.
        bed.parameters, bed.keep_on_failure = {**bed.parameters, **parameters}, None
        if is_borrowed := bed.held_until is None:
            bed.fence()
            no_keeping = " It outlasts this command, so --keep-on-failure does nothing." if keep_on_failure else ""
            warn(f"bedkeeper: using {', '.join(bed.beds)} under the enclosing lease {bed.lease_id}.{no_keeping}")
        else:
            warn(f"bedkeeper: holding {', '.join(bed.beds)}, lease {bed.lease_id}. {bed.lease.warning}".rstrip())
        _warn_of_reservation(bed.lease)
        path, printer = Path(folder, "context.json"), _MaintenancePrinter(bed)
        restart_file = Path(folder, "restart")
        is_outdated = False

        def follow_lease() -> None:
            nonlocal is_outdated
            _show_restart(bed, restart_file)
            # Read first, so that the bed is not called the holder's again before it has been checked.
            lease = bed.lease
            # A lab that does not answer is asked again at the next poll, and at the end.
            with suppress(Unavailable, OutcomeUnknown):
                is_outdated |= not bed.lost and bed.recheck_if_resumed()
                if is_outdated:  # Windows refuses while the command reads the file, so it may take another poll.
                    replace_context(bed, path)
                    is_outdated = False
                printer.print_changes(lease)

        env = exports(bed, path) | login_exports(bed, Path(folder), warn)
        env |= {} if is_borrowed else {RESTART_FILE: str(restart_file)}
        env["BEDKEEPER_ADDRESS"] = lab.address  # A later `login` must not move the command to another lab.
        code, error = guardian.run(command, env, bed, follow_lease)
        if is_borrowed:
            if bed.lease.term == TERM_BOOKING:  # No release will prove that it lasted.
                bed.fence()
        elif keep_on_failure and code and not error and not guardian.was_told_to_stop:
            warn(f"bedkeeper: {bed.keep_after_failure(keep_on_failure)}")
    if error:
        warn(f"bedkeeper: {command[0]}: {error}.")
    raise typer.Exit(code)


def _warn_of_reservation(lease: Lease) -> None:
    if lease.HasField("must_end_by"):
        warn(
            f"bedkeeper: a reservation follows, so the command must end by {when(lease.must_end_by)}. "
            f"It is stopped up to {format_duration(lease.ttl.ToTimedelta())} before that."
        )


def _show_restart(bed: "HeldBed", file: Path) -> None:
    if bed.expects_restart:
        file.touch()
    else:
        file.unlink(missing_ok=True)


class _MaintenancePrinter:
    """Says what maintenance is doing to the lease, since the command may not."""

    def __init__(self, bed: "HeldBed") -> None:
        self._bed = bed
        self._printed = (False, False)

    def print_changes(self, lease: Lease) -> None:
        asked, suspended = state = lease.HasField("hand_over"), lease.state == LEASE_STATE_SUSPENDED
        if state == self._printed or self._bed.lost:
            return
        self._printed = state
        if asked:
            stops = f" The command is stopped at {when(lease.hand_over.yield_by)} unless it yields."
            message = f"{lease.hand_over.maintainer} is waiting to maintain {labels_in_words(lease)}."
            warn(f"bedkeeper: {message}{stops if lease.policy == HAND_OVER_POLICY_PREEMPT else ''}")
        else:
            warn(f"bedkeeper: {labels_in_words(lease)} is {'yielded to maintenance' if suspended else 'yours again'}.")
