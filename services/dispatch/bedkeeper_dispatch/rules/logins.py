"""How a job's logins reach its devices, so that a test which a new manifest cut off is not taken to have failed."""

from collections.abc import Collection, Iterable

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.assignment_pb2 import Assignment
from bedkeeper.contract.keys import fold


def logins_in(assignment: Assignment, bed: str, held: Collection[str]) -> dict[str, str]:
    """Where the agent logs in to each held device, by its name."""
    listed = next((each.devices for each in assignment.beds if fold(each.name) == fold(bed)), ())
    return {
        each.facts.name: f"{each.path} {each.ssh.user}@{each.ssh.host}:{each.ssh.port}"
        for each in listed
        if each.HasField("ssh") and any(key in held for key in each.facts.keys)
    }


def withhold_failures(cases: Iterable[api.Case], cut_off: Iterable[str]) -> str:
    """A pass stands, since its test had all that it needed. Gives the cause in words."""
    cause = f"A new manifest changed or removed the login of {', '.join(sorted(cut_off))} during the job."
    for case in cases:
        if case.verdict == api.VERDICT_FAIL:
            case.verdict, case.missing = api.VERDICT_NO_VERDICT, api.CONDITION_RUN_COMPLETED
            case.next_action = f"{cause} That may be why this case failed. Submit again with --rerun."
    return cause
