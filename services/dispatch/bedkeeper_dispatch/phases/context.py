"""The description of the bed that a job's tests get. They have no token, so it holds all that their markers need."""

from copy import deepcopy
from typing import Any

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetBuildNamesRequest
from bedkeeper.contract.builds import base_of, builds_on
from bedkeeper.contract.context_format import context_of
from bedkeeper_definitions.model import JOB_BUILD
from bedkeeper_dispatch.claimed_job import ClaimedJob


async def job_context(claimed: ClaimedJob) -> dict[str, Any]:
    job, deps, placement = claimed.job, claimed.deps, claimed.record.placement
    bed = deepcopy(placement.booking)
    observed = [
        each for each in job.readings if claimed.definition.probe_named(each.probe, each.device).expect == JOB_BUILD
    ]
    for device in (*bed.devices, *bed.facts.devices):
        # What this job has read is newer than the record that the bed was booked by.
        if read := [each for each in observed if each.device == device.name]:
            values = dict.fromkeys(value for each in read for value in each.values)
            if list(values) != builds_on(device):
                device.ClearField("build_doubt")
                device.observed_build.CopyFrom(
                    Observation(values=values, job_id=job.job_id, evidence=read[-1].evidence)
                )
    names = {}
    for base in sorted({base_of(build, device) for device in bed.devices for build in builds_on(device)}):
        request = GetBuildNamesRequest(manifest_digest=placement.manifest_digest, build=base)
        names[base] = list((await deps.inventory.read(deps.bed_api.GetBuildNames, request, claimed.caller)).names)
    return context_of(bed, lease_id=job.lease_id, run_id=job.run_id, parameters=job.order.parameters, build_names=names)
