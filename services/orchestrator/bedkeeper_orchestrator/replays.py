"""Judges a stored run again: a replay against what the run saw, and a recheck against the lab as it is now."""

from copy import deepcopy

from bedkeeper.api.inventory.v1.bed_pb2 import BedMatch, Booking, Device
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import Result, Run
from bedkeeper.contract.keys import ADDRESS
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.callers import Caller
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.granting import Granting
from bedkeeper_orchestrator.job_orders import acquire_of, job_in
from bedkeeper_orchestrator.workflows import InventoryVersion, changes_a_lease, inventory_version, workflow_of


async def replay(deps: Dependencies, granting: Granting, run: Run, caller: Caller) -> api.ReplayRunResponse:
    if changes_a_lease(run.parameters) or (job_in(run.parameters) and not run.HasField("lease_request")):
        raise InvalidArgument("This run chose no bed, so there is nothing to replay.")
    projection = await workflow_of(run.parameters).project(deps, run, caller)
    again = Run(lease_request=projection.lease_request, result=projection.result)
    if projection.lease_request:
        version, frozen = inventory_version(run.context), run.context
        if frozen.granted_manifest_digest:
            version = InventoryVersion(
                manifest_digest=frozen.granted_manifest_digest,
                observations_version=frozen.granted_observations_version,
            )
        again.result.booking.CopyFrom((await granting.describe(run, run.lease, version, caller)).booking)
    return api.ReplayRunResponse(
        lease_request=projection.lease_request,
        result=again.result,
        identical=again.lease_request == run.lease_request and _is_same_result(again.result, run.result),
    )


async def recheck(granting: Granting, run: Run, now: Lease | None, caller: Caller) -> api.RecheckRunResponse:
    """`now` is the run's lease as it is at present."""
    if not run.HasField("lease_request"):
        raise InvalidArgument("This run booked nothing. Give the run that acquired the lease.")
    # A lease of a whole bed has gained the devices that were added since.
    lease = now if now and not acquire_of(run.parameters).booking.need.devices else run.lease
    if now:
        # Any lease has gained its addresses in its bed's new network.
        gained = [key for key in now.keys if key.startswith(ADDRESS) and key not in lease.keys]
        lease = deepcopy(lease)
        lease.keys.extend(gained)
    described = await granting.recheck(run, lease, caller, was_in_use=True)
    return api.RecheckRunResponse(booking=described.booking)


def _is_same_result(replayed: Result, stored: Result) -> bool:
    """Those of release 0.1.0 give no builds where none was asked for, no health, and do not mark instruments."""
    replayed = deepcopy(replayed)
    pairs: list[tuple[Booking | BedMatch, Booking | BedMatch]] = [(replayed.booking, stored.booking)]
    for again, first in (*pairs, *zip(replayed.search.beds, stored.search.beds, strict=False)):
        if first.HasField("build") and not first.build.ByteSize():
            again.build.Clear()
    rows = [(replayed.facts.status, stored.facts.status), *zip(replayed.search.beds, stored.search.beds, strict=False)]
    for row, first_row in rows:
        if row.HasField("health") and not first_row.HasField("health"):
            row.ClearField("health")
    if not any(device.has_connection for device in _devices_in(stored)):
        for device in _devices_in(replayed):
            device.has_connection = False
    return replayed == stored


def _devices_in(result: Result) -> list[Device]:
    return [*result.booking.devices, *result.booking.facts.devices, *result.facts.facts.devices]
