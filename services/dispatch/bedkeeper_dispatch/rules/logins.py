"""What it means for a job's verdicts that a new manifest has changed its logins."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedBed
from bedkeeper.api.inventory.v1.assignment_service_pb2 import LoginChange


def endpoints_in(bed: AssignedBed, held: Collection[str]) -> dict[str, str]:
    """Where the agent logs in to each held device, by its path."""
    return {
        each.path: f"{each.ssh.host}:{each.ssh.port}"
        for each in bed.devices
        if each.HasField("ssh") and any(key in held for key in each.facts.keys)
    }


def withhold_verdicts(cases: Iterable[api.Case], endpoints: Mapping[str, str], changes: Sequence[LoginChange]) -> str:
    """A lost login can fail a case. One that led elsewhere can also pass it. Gives the cause, if a case is affected."""
    if moved := {each.path for each in changes if each.endpoint not in ("", endpoints[each.path])}:
        how, in_doubt = f"gave {_names(moved)} another address", [api.VERDICT_FAIL, api.VERDICT_PASS]
    elif changes:
        how, in_doubt = f"changed or removed the login of {_names(each.path for each in changes)}", [api.VERDICT_FAIL]
    else:
        return ""
    cause, affected = f"A new manifest {how} during the job.", [case for case in cases if case.verdict in in_doubt]
    for case in affected:
        case.verdict, case.missing = api.VERDICT_NO_VERDICT, api.CONDITION_RUN_COMPLETED
        case.next_action = f"{cause} Submit again with --rerun."
    return cause if affected else ""


def _names(paths: Iterable[str]) -> str:
    return ", ".join(sorted({path.rpartition("/")[2] for path in paths}))
