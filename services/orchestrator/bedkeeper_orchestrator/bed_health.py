"""The hub's side of `bed check` and `bed report`."""

import asyncio
import time
from collections.abc import Sequence
from datetime import timedelta

from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetBedFactsRequest
from bedkeeper.api.leases.v1.lease_pb2 import KeyState
from bedkeeper.api.leases.v1.lease_service_pb2 import ReportKeysRequest, RequestCheckRequest
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.errors import InvalidArgument, LimitExceeded, NotAvailableToYou, OutcomeUnknown, Unavailable
from bedkeeper_common.arguments import checked_duration
from bedkeeper_common.callers import Caller
from bedkeeper_orchestrator.dependencies import Dependencies

_LONGEST_WAIT = timedelta(minutes=10)
_POLL = timedelta(milliseconds=250)


async def check_bed(deps: Dependencies, request: api.CheckBedRequest, caller: Caller) -> api.CheckBedResponse:
    wait = checked_duration(request.wait, "wait") if request.wait.ByteSize() else timedelta()
    if wait > _LONGEST_WAIT:
        raise LimitExceeded("A wait for a check lasts at most 10 minutes. Give a shorter one.")
    give_up_at = time.monotonic() + wait.total_seconds()
    device_keys = [key for device in (await _facts(deps, request.bed, caller)).devices for key in device.keys]
    if not device_keys:
        return api.CheckBedResponse(progress=api.CHECK_PROGRESS_NO_AGENT)
    asked = RequestCheckRequest(keys=device_keys, request_id=request.request_id)
    await deps.leases.change(deps.lease_api.RequestCheck, asked, caller)
    while True:
        try:
            view = await deps.lease_view(device_keys, caller, with_health=True)
        except Unavailable as error:
            raise OutcomeUnknown(
                f"The check was asked for, and its result could not be read. {error.message}"
            ) from error
        states = [state for state in view.keys if state.key in device_keys]
        progress = _progress(states)
        if progress != api.CHECK_PROGRESS_PENDING or time.monotonic() >= give_up_at:
            return api.CheckBedResponse(progress=progress, key_states=states)
        await asyncio.sleep(_POLL.total_seconds())


def _progress(states: Sequence[KeyState]) -> api.CheckProgress.ValueType:
    if not any(state.condition.lab_host for state in states):
        return api.CHECK_PROGRESS_NO_AGENT
    due = [state for state in states if state.condition.is_check_due]
    in_use = {_unit_of(state.key) for state in due if state.lease_id or state.freezes or state.pins}
    if any(state.condition.is_claimed or _unit_of(state.key) not in in_use for state in due):
        return api.CHECK_PROGRESS_PENDING
    # A shared device that another bed is using does not keep this bed's own check from being done.
    has_own = any(state.condition.lab_host and state.key.startswith(keys.BED) for state in states)
    is_held_up = any(unit.startswith(keys.BED) or not has_own for unit in in_use)
    return api.CHECK_PROGRESS_IN_USE if is_held_up else api.CHECK_PROGRESS_DONE


def _unit_of(key: str) -> str:
    return "/".join(key.split("/")[:2])


async def report_bed(deps: Dependencies, request: api.ReportBedRequest, caller: Caller) -> None:
    facts = await _facts(deps, request.bed, caller)
    own_keys = [key for device in facts.devices if not device.shared for key in device.keys]
    if not own_keys:
        raise InvalidArgument(
            f"{facts.bed} has only shared devices, so it cannot be reported. Ask an admin to freeze it."
        )
    report = ReportKeysRequest(
        unit=_unit_of(own_keys[0]), keys=own_keys, reason=request.reason, request_id=request.request_id
    )
    try:
        await deps.leases.change(deps.lease_api.ReportKeys, report, caller)
    except NotAvailableToYou as error:
        raise NotAvailableToYou(
            f"Only a holder of {facts.bed}, or someone who may do maintenance, can report it."
        ) from error


async def _facts(deps: Dependencies, bed: str, caller: Caller) -> BedFacts:
    return (await deps.inventory.read(deps.bed_api.GetBedFacts, GetBedFactsRequest(bed=bed), caller)).facts
