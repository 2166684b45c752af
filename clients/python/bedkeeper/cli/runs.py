"""`run ...`."""

from itertools import islice
from typing import Annotated

import typer

from bedkeeper.api.orchestrator.v1.run_pb2 import Run, Workflow
from bedkeeper.cli import wording
from bedkeeper.cli.leases import OfUser
from bedkeeper.cli.options import Json, Limit, connected, group
from bedkeeper.cli.output import clock, details, print_json, say, some, table, when
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.job_words import job_status
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.lease_words import labels_in_words

app = group("Read the record of each search and booking.")

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run id, or a bed on which you have one lease.")]


@app.command("list")
def list_runs(user: OfUser = "", limit: Limit = 50, as_json: Json = False) -> None:
    """List your runs, newest first. An admin sees everyone's."""
    with connected() as lab:
        runs = list(islice(lab.runs(owner=user), limit))
    if as_json:
        print_json({"runs": runs})
        return
    rows = [(run.run_id, clock(run.created_at), person_words(run.owner, run.acted_by), _what(run)) for run in runs]
    table(("run", "time", "owner", "workflow"), rows, if_empty="No runs.")


@app.command()
def show(run: RunName, as_json: Json = False) -> None:
    """Show a run and the present state of its lease."""
    with connected() as lab:
        found = lab.run(run)
    record, lease = found.run, found.lease if found.HasField("lease") else None
    job = found.job if found.HasField("job") else None
    if as_json:
        print_json(json_form(record) | {"lease_then": json_form(record)["lease"], "lease": lease, "job": job})
        return
    booked = [record.result.booking, *record.result.booking.other_beds]
    say(f"Run {record.run_id}: {_what(record)}")
    details(
        ("owner", person_words(record.owner, record.acted_by)),
        ("started", when(record.created_at)),
        ("predecessor", record.predecessor),
        ("manifest", record.context.manifest_digest and f"doc:beds@{record.context.manifest_digest[:12]}"),
        ("beds", some([row.bed for row in record.result.search.beds])),
        ("devices", ", ".join(device.name for bed in booked for device in bed.devices)),
        ("addresses", ", ".join(each.address for bed in booked for each in bed.addresses)),
        ("lease", f"{lease.lease_id}, {wording.lease_status(lease)}" if lease else ""),
        ("job", f"{job.job_id}, {job_status(job)}" if job else ""),
        ("trace", record.trace_id),
    )


@app.command()
def replay(run: RunName, as_json: Json = False) -> None:
    """Work a run's decision out again from its frozen context. Nothing is leased."""
    with connected() as lab:
        found = lab.replay(run)
    if as_json:
        print_json(found)
    else:
        what = "lease request and result" if found.HasField("lease_request") else "result"
        say(f"The replay gives {'the same' if found.identical else 'ANOTHER'} {what}. Add --json to see it.")
    raise typer.Exit(0 if found.identical else 1)


def _what(run: Run) -> str:
    action = run.parameters.bed_booking.WhichOneof("action")
    subject = labels_in_words(run.lease) or run.parameters.bed_facts.bed
    return " ".join(filter(None, [word_for(Workflow, run.workflow).replace("_", "-"), action, subject]))
