"""Runs the benchmarks that are named, or all."""

import os
import platform
from contextlib import AsyncExitStack
from typing import Annotated

import typer
import uvloop

from bedkeeper.transport.program_setup import collect_garbage_less_often, turn_off_grpc_fork_handlers
from benchmarks import bystander, capacity, comparisons, fitness, large_labs, logins, long_history, small_job, storage
from benchmarks.first_page import first_page
from benchmarks.importing import importing
from benchmarks.large_jobs import large_bundles, large_file
from benchmarks.load import Timing
from benchmarks.many_cases import many_cases
from benchmarks.reservations import reservations as full_calendar

BENCHMARKS = {
    each.__name__.replace("_", "-"): each
    for each in (
        *(comparisons.keys, comparisons.booking, comparisons.scale, comparisons.hand_over, comparisons.fence),
        *(comparisons.one_address, comparisons.bed_list),
        *(capacity.heartbeats, capacity.publishing, capacity.memory, importing),
        *(many_cases, large_file, large_bundles),
        *(bystander.bystander, long_history.history),
        *(large_labs.listing, large_labs.new_needs, large_labs.where, large_labs.two_beds, storage.storage),
        *(logins.relay, logins.idle_sessions),
        *(fitness.checked_hand_over, fitness.idle_checks),
        small_job.small_job,
        full_calendar,
        first_page,
    )
}


async def _run(name: str, timing: Timing) -> None:
    print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
    async with AsyncExitStack() as stack:
        await BENCHMARKS[name](stack, timing)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(BENCHMARKS))] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    seconds: Annotated[float, typer.Option(min=0.1, help="Of each round.")] = 4,
    soak_seconds: Annotated[float, typer.Option(min=15, help="Of the heartbeat benchmark.")] = 300,
    events: Annotated[int, typer.Option(min=1000, help="In a long history.")] = 2_000_000,
    few_events: Annotated[int, typer.Option(min=1000, help="In a short history.")] = 20_000,
    idle_beds: Annotated[int, typer.Option(min=1, help="That an agent checks.")] = 1000,
    rows: Annotated[int, typer.Option(min=10, help="Of the larger table that is imported.")] = 50_000,
    reservations: Annotated[int, typer.Option(min=100, help="In a full calendar.")] = 10_000,
) -> None:
    if events <= few_events:
        raise typer.BadParameter("--events must be more than --few-events.")
    if unknown := set(names or ()) - BENCHMARKS.keys():
        raise typer.BadParameter(f"There is no benchmark {unknown.pop()!r}. Choose among {', '.join(BENCHMARKS)}.")
    collect_garbage_less_often()
    turn_off_grpc_fork_handlers()
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}; medians of {rounds} rounds"
    )
    for name in names or BENCHMARKS:
        uvloop.run(_run(name, Timing(rounds, seconds, soak_seconds, events, few_events, idle_beds, rows, reservations)))


if __name__ == "__main__":
    typer.run(main)
