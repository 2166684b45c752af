"""InstrumentService."""

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_INSTRUMENTS
from bedkeeper.api.inventory.v1 import instrument_service_pb2 as api
from bedkeeper.contract.keys import fold, instrument_name
from bedkeeper.errors import DeviceUnavailable, InvalidArgument, NotFound
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_common.database import Database
from bedkeeper_inventory import store
from bedkeeper_inventory.catalog import Catalog
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.manifest.report import quoted


class InstrumentServicer:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog

    @allow(services=(Service.ORCHESTRATOR,))
    async def AnnounceBroker(self, request: api.AnnounceBrokerRequest, _: Caller) -> api.AnnounceBrokerResponse:
        async with self._database.writing() as connection:
            await store.save_broker(connection, fold(request.broker), request.address)
        return api.AnnounceBrokerResponse()

    @allow(FEATURE_INSTRUMENTS)
    async def LocateInstrument(self, request: api.LocateInstrumentRequest, _: Caller) -> api.LocateInstrumentResponse:
        if not request.takes_ticket:
            raise InvalidArgument(
                "This client would send your token to the broker, which takes only a ticket. Nothing was sent. Upgrade "
                "Bedkeeper to 0.2.0 or later. With plain gRPC, set takes_ticket and use AgentService/IssueTicket."
            )
        manifest = (await self._catalog.snapshot((await self._catalog.present())[0])).manifest
        if (instrument := manifest.instruments.get(instrument_name(request.device))) is None:
            raise _not_found(request.device, manifest)
        if device := manifest.withheld.get(instrument.key):
            raise DeviceUnavailable(
                f"{instrument.names[0]} is withheld until an admin corrects the manifest. {device.withheld}"
            )
        async with self._database.reading() as connection:
            if (address := await store.broker_address(connection, instrument.broker)) is None:
                raise DeviceUnavailable(f"Its broker, {instrument.broker}, has never run. Ask an admin to start it.")
        return api.LocateInstrumentResponse(key=instrument.key, broker=instrument.broker, address=address)


def _not_found(device: str, manifest: Manifest) -> NotFound:
    owner = instrument_name(device).partition("/")[0]
    there = [name for name in manifest.instruments if name.startswith(f"{owner}/")][:20]
    advice = f"These have a connection: {', '.join(there)}." if there else "Name it as BED/DEVICE or shared/DEVICE."
    return NotFound(f"There is no instrument {quoted(device)}. {advice}")
