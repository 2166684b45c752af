"""InstrumentService."""

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_INSTRUMENTS
from bedkeeper.api.inventory.v1 import instrument_service_pb2 as api
from bedkeeper.contract.keys import fold, instrument_name
from bedkeeper.errors import DeviceUnavailable, NotFound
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

    @allow(services=(Service.BROKER,))
    async def AnnounceBroker(self, request: api.AnnounceBrokerRequest, _: Caller) -> api.AnnounceBrokerResponse:
        async with self._database.writing() as connection:
            await store.save_broker(connection, fold(request.broker), request.address)
        answer = api.AnnounceBrokerResponse(manifest_digest=(await self._catalog.present())[0])
        if answer.manifest_digest not in ("", request.known_manifest_digest):
            manifest = (await self._catalog.snapshot(answer.manifest_digest)).manifest
            every = (each for each in manifest.instruments.values() if each.key not in manifest.withheld)
            answer.instruments.extend(
                {each.key: each for each in every if each.broker == fold(request.broker)}.values()
            )
        return answer

    @allow(FEATURE_INSTRUMENTS)
    async def LocateInstrument(self, request: api.LocateInstrumentRequest, _: Caller) -> api.LocateInstrumentResponse:
        manifest = (await self._catalog.snapshot((await self._catalog.present())[0])).manifest
        if (instrument := manifest.instruments.get(instrument_name(request.device))) is None:
            raise _not_found(request.device, manifest)
        if device := manifest.withheld.get(instrument.key):
            raise DeviceUnavailable(
                f"{instrument.names[0]} is withheld until an admin corrects the manifest. {device.withheld}"
            )
        async with self._database.reading() as connection:
            if not (address := await store.broker_address(connection, instrument.broker)):
                raise DeviceUnavailable(f"Its broker, {instrument.broker}, has never run. Ask an admin to start it.")
        return api.LocateInstrumentResponse(key=instrument.key, broker=instrument.broker, address=address)


def _not_found(device: str, manifest: Manifest) -> NotFound:
    owner = instrument_name(device).partition("/")[0]
    there = [name for name in manifest.instruments if name.startswith(f"{owner}/")][:20]
    advice = f"These have a connection: {', '.join(there)}." if there else "Name it as BED/DEVICE or shared/DEVICE."
    return NotFound(f"There is no instrument {quoted(device)}. {advice}")
