"""Which actions on the bed as a whole would work for one user now."""

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_JOBS
from bedkeeper.api.inventory.v1 import bed_pb2 as beds
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_ACTIVE, PURPOSE_MAINTENANCE
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_WAITING
from bedkeeper.contract import keys
from bedkeeper.contract.pins import AGENT
from bedkeeper_web.sections.bed.safety import keys_for_maintenance, maintenance_leases, maintenance_request
from bedkeeper_web.sections.bed.view import BedView


def offers_of(view: BedView, *, for_some_devices: bool = False) -> set[str]:
    """`for_some_devices` is for a search's row, whose devices may be free though others are not."""
    wanted, availability = keys_for_maintenance(view), view.found.status.availability
    states = view.states_of(wanted)
    own = [each for each in states if each.key.startswith(keys.BED)]
    # The lab queues nobody behind maintenance.
    is_maintained = any(each.lease_id and each.purpose == PURPOSE_MAINTENANCE for each in states)
    is_mine = any(lease.holder == view.me.name for lease in view.leases)
    is_waiting = any(wait.state == WAIT_STATE_WAITING for wait in view.waits)
    is_kept = view.found.is_kept_for_other_teams
    is_barred = is_maintained or is_kept or availability == beds.AVAILABILITY_WITHHELD or not view.devices
    may_ask = not (is_barred or maintenance_leases(view) or maintenance_request(view))
    has_own_devices = any(not each.shared for each in view.devices)
    holds_own = any(
        lease.holder == view.me.name and lease.state == LEASE_STATE_ACTIVE and each.lease_id == lease.lease_id
        for lease in view.leases
        for each in own
    )
    is_reported = any(each.condition.is_reported for each in own)
    works = {
        "book": not (is_waiting or is_kept) and (for_some_devices or not (is_mine or is_barred)),
        "request-maintenance": view.may_maintain and may_ask and not any(each.freezes for each in states),
        "override": view.is_admin and may_ask and needs_override(view),
        "freeze": view.is_admin
        and bool(view.devices)
        and not any(each.freezes for each in (own if has_own_devices else states)),
        "check": _may_check(view),
        "report": has_own_devices and not is_reported and (holds_own or view.may_maintain),
    }
    return {name for name, does in works.items() if does}


def needs_override(view: BedView) -> bool:
    """Even an override waits for a process to stop and for sessions to be cut, and it takes no lease away."""
    return any(
        state.freezes
        or any(pin.service != AGENT and not pin.HasField("stop_by") and not state.lease_id for pin in state.pins)
        for state in view.states_of(keys_for_maintenance(view))
    )


def _may_check(view: BedView) -> bool:
    status = view.found.status
    if status.health.needs_maintainer:
        return view.may_maintain
    if any(each.condition.lab_host for each in view.states):
        return not all(each.condition.is_check_due for each in view.states if each.condition.lab_host)
    # A gateway that runs alone checks a bed with a job, which needs the bed.
    is_free = status.availability == beds.AVAILABILITY_FREE_IN_RECORDS
    return bool(view.found.facts.executor) and is_free and view.may(FEATURE_JOBS)
