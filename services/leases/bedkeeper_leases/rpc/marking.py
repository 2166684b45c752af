"""The RPCs for pins and freezes."""

from collections.abc import Iterable

from google.protobuf.json_format import MessageToDict

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.errors import InvalidArgument
from bedkeeper.keys import MAX_KEYS
from bedkeeper_common.arguments import checked_text, required_reason
from bedkeeper_common.callers import Caller, Service, Users, allow, not_available
from bedkeeper_common.request_ids import MAX_REQUEST_ID
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.rpc.base import OPERATORS, Servicer
from bedkeeper_leases.views import Row


class Marking(Servicer):
    @allow(services=OPERATORS)
    async def PinKeys(self, request: api.PinKeysRequest, caller: Caller) -> api.PinKeysResponse:
        pin = _pin(request.pin_id, caller) | {"forbids_preemption": request.forbids_preemption}
        answer = await self._leases.change("pin", request, caller, keys=checked_keys(request.keys), **pin)
        return api.PinKeysResponse(tokens=answer["tokens"])

    @allow(services=(Service.DISPATCH,))
    async def CheckPin(self, request: api.CheckPinRequest, caller: Caller) -> api.CheckPinResponse:
        pin = _pin(request.pin_id, caller)
        if (history := await self._leases.store.pin_history(pin["service"], pin["pin_id"])) is None:
            return api.CheckPinResponse()
        event = history["disturbance"] and self._leases.viewer(caller).event(history["disturbance"])
        return api.CheckPinResponse(is_known=True, disturbance=event)

    @allow(services=OPERATORS)
    async def UnpinKeys(self, request: api.UnpinKeysRequest, caller: Caller) -> api.UnpinKeysResponse:
        await self._leases.change("unpin", request, caller, **_pin(request.pin_id, caller))
        return api.UnpinKeysResponse()

    @allow(Users.ADMINS, services=OPERATORS)
    async def FreezeKeys(self, request: api.FreezeKeysRequest, caller: Caller) -> api.FreezeKeysResponse:
        answer = await self._leases.change("freeze", request, caller, **_mark(request.keys, request.reason, caller))
        return api.FreezeKeysResponse(freeze_id=answer["freeze_id"])

    @allow(FEATURE_BEDS, services=OPERATORS)
    async def ThawKeys(self, request: api.ThawKeysRequest, caller: Caller) -> api.ThawKeysResponse:
        # A service that acts for an admin still lifts only its own.
        is_admin = caller.is_admin and caller.service is None
        if request.force and not is_admin:
            raise not_available()
        which = {"freeze_id": request.freeze_id, "any_freeze": is_admin, "force": request.force}
        answer = await self._leases.change(
            "thaw", request, caller, **_mark(request.keys, request.reason, caller), **which
        )
        return api.ThawKeysResponse(thawed_keys=answer["thawed"], unpinned_keys=answer["unpinned"])

    @allow(services=(Service.INVENTORY,))
    async def CoverNewKeys(self, request: api.CoverNewKeysRequest, caller: Caller) -> api.CoverNewKeysResponse:
        asked = MessageToDict(request, preserving_proto_field_name=True)
        answer = await self._leases.change("cover_new_keys", request, caller, **asked, most_keys=MAX_KEYS)
        return api.CoverNewKeysResponse(covered_keys=answer["covered"])


def _pin(pin_id: str, caller: Caller) -> Row:
    if not pin_id:
        raise InvalidArgument("Give the pin an id, such as a new UUID.")
    return {
        "pin_id": checked_text(pin_id, "pin id", MAX_REQUEST_ID),
        "service": caller.service,
        "actor": caller.actor,
    }


def _mark(keys: Iterable[str], reason: str, caller: Caller) -> Row:
    if not (checked := checked_keys(keys)):
        raise InvalidArgument("Name at least one key.")
    return {"keys": checked, "reason": required_reason(reason), "actor": caller.actor}
