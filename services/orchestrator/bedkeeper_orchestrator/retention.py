"""Deletes old runs. A job's run leaves a small row for good, so that its request can never take a bed again."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper.errors import RequestIdReused
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.cleaning import delete_in_steps
from bedkeeper_common.database import Database
from bedkeeper_common.request_ids import encoded
from bedkeeper_orchestrator.dependencies import Dependencies

_RUNS_PER_STEP = 100
_HAS_EXPIRED = """
    lease_id IS NULL AND workflow IN ('', 'WORKFLOW_BED_SEARCH', 'WORKFLOW_BED_FACTS')
    AND created_at < now() - $1::interval
"""
_OLD_RUNS = """
    SELECT created_at, serial, lease_id::text FROM orchestrator.runs
    WHERE lease_id IS NOT NULL AND created_at < now() - $1::interval AND (created_at, serial) > ($2, $3)
    ORDER BY created_at, serial LIMIT $4
"""
_IS_OF_A_JOB = "workflow IN ('WORKFLOW_BED_JOB', 'WORKFLOW_BED_OBSERVE', 'WORKFLOW_BED_UPGRADE')"
_DELETE_RUNS = f"""
    WITH deleted AS (DELETE FROM orchestrator.runs WHERE serial = ANY ($1) AND NOT {_IS_OF_A_JOB})
    UPDATE orchestrator.runs SET lease_id = NULL, record = '', refusal = $2 WHERE serial = ANY ($1) AND {_IS_OF_A_JOB}
"""
_SPENT = "This request id started a job long ago. `bedkeeper job list` shows it. Use a new id."


def delete_expired(database: Database) -> AsyncIterator[int]:
    """Searches, readings of facts and refusals. None has changed anything, so only its request id keeps it."""
    return delete_in_steps(database, "orchestrator.runs", _HAS_EXPIRED, REQUEST_IDS_LAST)


async def delete_old_runs(database: Database, deps: Dependencies, retention_period: timedelta) -> AsyncIterator[int]:
    """Keeps the runs of a live lease, which its holder needs for a job or an extension."""
    caller, after = Caller(User(), Service.ORCHESTRATOR), (datetime.fromtimestamp(0, UTC), 0)
    while True:
        async with database.reading() as connection:
            rows = await connection.fetch(_OLD_RUNS, retention_period, *after, _RUNS_PER_STEP)
        if not rows:
            return
        after = rows[-1]["created_at"], rows[-1]["serial"]
        leases = {lease_id: await deps.lease(lease_id, caller) for lease_id in {row["lease_id"] for row in rows}}
        ended = {lease_id for lease_id, lease in leases.items() if lease is None or lease.HasField("ending")}
        serials = [row["serial"] for row in rows if row["lease_id"] in ended]
        async with database.writing() as connection:
            await connection.execute(_DELETE_RUNS, serials, encoded(RequestIdReused(_SPENT)))
        yield len(serials)
