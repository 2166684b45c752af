"""The RPCs for pins and freezes."""

from collections.abc import Iterable

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, User
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.contract import pins
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import checked_text, required_reason
from bedkeeper_common.callers import Caller, Service, Users, allow, not_available
from bedkeeper_common.request_ids import MAX_REQUEST_ID
from bedkeeper_leases import commands
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.cover_new_keys import address_moves, cover_commands
from bedkeeper_leases.rpc.base import HARDWARE_SERVICES, Servicer, lease_id_in


class PinsAndFreezes(Servicer):
    @allow(services=(*HARDWARE_SERVICES, Service.ORCHESTRATOR))
    async def PinKeys(self, request: api.PinKeysRequest, caller: Caller) -> api.PinKeysResponse:
        service, actor = _owner(request, caller)
        if caller.service is Service.ORCHESTRATOR:
            caller = Caller(User(name=request.holder), caller.service)
        command = commands.Pin(
            pin_id=_checked_pin_id(request.pin_id),
            lease_id=lease_id_in(request),
            service=service,
            lab_host=request.lab_host.name or None,
            keys=checked_keys(request.keys),
            forbids_preemption=request.forbids_preemption,
        )
        answer = await self._leases.store.change(command, commands.Sender(caller.name, actor))
        return api.PinKeysResponse(tokens=self._leases.accepted(answer, caller)["tokens"])

    @allow(services=(*HARDWARE_SERVICES, Service.ORCHESTRATOR), is_routine=True)
    async def CheckPin(self, request: api.CheckPinRequest, caller: Caller) -> api.CheckPinResponse:
        history = await self._leases.queries.pin_history(_owner(request, caller)[0], _checked_pin_id(request.pin_id))
        viewer, closure = self._leases.viewer(caller), await self._leases.queries.last_closure()
        return api.CheckPinResponse(
            is_known=history is not None,
            disturbance=viewer.event(history["disturbance"]) if history and history["disturbance"] else None,
            last_closure=viewer.event(closure) if closure else None,
        )

    @allow(services=(*HARDWARE_SERVICES, Service.ORCHESTRATOR))
    async def UnpinKeys(self, request: api.UnpinKeysRequest, caller: Caller) -> api.UnpinKeysResponse:
        service, actor = _owner(request, caller)
        command = commands.Unpin(
            service=service,
            lab_host=request.lab_host.name or None,
            pin_id=_checked_pin_id(request.pin_id),
            freeze_reason=required_reason(request.freeze_reason) if request.freeze_reason else None,
            keys_if_unknown=checked_keys(request.keys_if_unknown),
        )
        self._leases.accepted(await self._leases.store.change(command, commands.Sender(caller.name, actor)), caller)
        return api.UnpinKeysResponse()

    @allow(Users.ADMINS, services=HARDWARE_SERVICES)
    async def FreezeKeys(self, request: api.FreezeKeysRequest, caller: Caller) -> api.FreezeKeysResponse:
        command = commands.Freeze(keys=_some_keys(request.keys), reason=required_reason(request.reason))
        return api.FreezeKeysResponse(freeze_id=(await self._leases.change(command, request, caller))["freeze_id"])

    @allow(FEATURE_BEDS, services=HARDWARE_SERVICES)
    async def ThawKeys(self, request: api.ThawKeysRequest, caller: Caller) -> api.ThawKeysResponse:
        # A service that acts for an admin still lifts only its own.
        is_admin = caller.is_admin and caller.service is None
        if request.force and not is_admin:
            raise not_available()
        command = commands.Thaw(
            keys=_some_keys(request.keys),
            reason=required_reason(request.reason),
            freeze_id=request.freeze_id,
            any_freeze=is_admin,
            force=request.force,
        )
        answer = await self._leases.change(command, request, caller)
        return api.ThawKeysResponse(
            thawed_keys=answer["thawed"], unpinned_keys=answer["unpinned"], uncleaned_keys=answer.get("uncleaned")
        )

    @allow(services=(Service.INVENTORY,))
    async def CoverNewKeys(self, request: api.CoverNewKeysRequest, caller: Caller) -> api.CoverNewKeysResponse:
        covered: set[str] = set()
        queries = self._leases.queries
        moves = address_moves(request.network_moves, await queries.address_users()) if request.network_moves else []
        for command in cover_commands(request, await queries.keys_in_use(), moves):
            covered.update((await self._leases.change(command, request, caller))["covered"])
        return api.CoverNewKeysResponse(covered_keys=sorted(covered))


def _owner(request: api.PinKeysRequest | api.CheckPinRequest | api.UnpinKeysRequest, caller: Caller) -> tuple[str, str]:
    """The service whose pin it is, and the actor that the history names."""
    if request.HasField("lab_host") != (caller.service is Service.ORCHESTRATOR):
        raise not_available()
    if caller.service is not Service.ORCHESTRATOR:
        return str(caller.service), caller.actor
    if request.lab_host.is_broker:
        return pins.BROKER, f"service:{pins.BROKER}"
    return pins.AGENT, f"agent:{request.lab_host.name}"


def _checked_pin_id(pin_id: str) -> str:
    if not pin_id:
        raise InvalidArgument("Give the pin an id, such as a new UUID.")
    return checked_text(pin_id, "pin id", MAX_REQUEST_ID)


def _some_keys(keys: Iterable[str]) -> list[str]:
    if not (checked := checked_keys(keys)):
        raise InvalidArgument("Name at least one key.")
    return checked
