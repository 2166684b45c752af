"""Records when beds come into doubt and out of it: an agent is absent, or a gateway could not reach a device.

Both depend on the clock. As observations they have a version, so plans can be cached and runs can be replayed.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import UTC, datetime, timedelta

from bedkeeper.api.identity.v1.agent_service_pb2 import GetAbsentAgentsRequest
from bedkeeper.api.identity.v1.agent_service_pb2_grpc import AgentServiceStub
from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.contract.keys import fold
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper_common.database import Database
from bedkeeper_common.peers import Peer
from bedkeeper_inventory.catalog import Catalog, Snapshot
from bedkeeper_inventory.manifest.model import Bed, Probed
from bedkeeper_inventory.observations import Kind, ObservationRecord

DOUBT_PERIOD = timedelta(seconds=2)
_SHORTEST_DOUBT, _LONGEST_DOUBT = timedelta(minutes=1), timedelta(hours=1)


def probe_records(bed: Bed, failure: str, read_after: int | None) -> Iterator[ObservationRecord]:
    name = fold(bed.name)
    if failure and not (bed.probed and bed.probed.failure):
        yield ObservationRecord(Kind.FAILING, name, "", read_after=read_after)
    yield ObservationRecord(Kind.PROBED, name, "", Observation(values=[failure] if failure else []), "", read_after)


def retry_at(probed: Probed) -> datetime:
    """A minute more than the bed has been failing, so the time doubles if each retry fails."""
    return probed.at + min(_SHORTEST_DOUBT + (probed.at - (probed.failing_since or probed.at)), _LONGEST_DOUBT)


async def record_doubts(catalog: Catalog, database: Database, identity: Peer) -> AsyncIterator[int]:
    """A chore. What it finds is left out if another replica has recorded something newer since the snapshot."""
    if not (await catalog.present())[0]:
        return
    known = await catalog.snapshot("")
    listed = await identity.read(AgentServiceStub(identity.channel).GetAbsentAgents, GetAbsentAgentsRequest())
    records = list(_absences(known, {name: at.ToDatetime(UTC) for name, at in listed.last_seen_at.items()}))
    probed = {name: bed.probed for name, bed in known.manifest.beds.items() if bed.probed}
    if due := {name: retry_at(each) for name, each in probed.items() if each.failure and not each.is_retry_due}:
        async with database.reading() as connection:
            now = await connection.fetchval("SELECT now()")
        ended = [name for name, at in due.items() if at <= now]
        records += [ObservationRecord(Kind.RETRY_DUE, name, "", read_after=known.version) for name in ended]
    if records:
        await catalog.record(records)
    yield len(records)


def _absences(known: Snapshot, absent: Mapping[str, datetime]) -> Iterator[ObservationRecord]:
    recorded = known.manifest.absent_agents
    for name in absent.keys() - recorded.keys():
        observation = Observation(values=["absent"], observed_at=to_timestamp(absent[name]))
        yield ObservationRecord(Kind.ABSENT, name, "", observation, read_after=known.version)
    for name in recorded.keys() - absent.keys():
        yield ObservationRecord(Kind.ABSENT, name, "", read_after=known.version)
