"""Fitness costs other leases nothing, and a check's work under the lock does not grow with the lab."""

import json
from datetime import timedelta
from uuid import uuid4

import pytest

from bedkeeper_common.database import to_json
from bedkeeper_leases import commands

TOUCHED = """
    SELECT sum(seq_scan + idx_scan + n_tup_ins) AS statements, sum(seq_tup_read + idx_tup_fetch) AS rows
    FROM pg_stat_xact_user_tables WHERE relname = ANY ($1)
"""


async def change(sql, command):
    batch = to_json([{"action": command.action, "sender": commands.Sender("u", "u"), "arguments": command}])
    return json.loads(await sql.fetchval("SELECT leases.change($1)", batch))


@pytest.mark.new_database
async def test_other_leases_read_no_condition_and_a_check_reads_only_its_own(sql):
    keys = [commands.UnitKey(f"bed/{n}/lb0", f"bed/{n}", "rack-1", True) for n in range(1000)]
    await change(sql, commands.SetUnits(keys=keys))
    booking = {"term": "TERM_BOOKING", "purpose": "PURPOSE_PRODUCTION", "policy": "HAND_OVER_POLICY_WAIT"}

    async with sql.transaction():
        before = await sql.fetchrow(TOUCHED, ["conditions", "set_aside"])
        for key in ("lock/a", "bed/plain/lb0"):
            lease = (await change(sql, commands.Acquire(keys=[key], **booking)))["lease"]
            await change(sql, commands.Release(lease_id=lease["lease_id"], process_may_be_running=False))
        assert await sql.fetchrow(TOUCHED, ["conditions", "set_aside"]) == before

        before, claim_id = await sql.fetchrow(TOUCHED, ["conditions", "keys"]), uuid4()
        await change(
            sql, commands.Claim(lab_host="rack-1", unit="bed/7", claim_id=claim_id, duration=timedelta(hours=1))
        )
        passed = commands.ClaimResult(["bed/7/lb0"], "CHECK_VERDICT_PASSED", None, "", "", True, [])
        ended = await change(sql, commands.EndClaim(lab_host="rack-1", claim_id=claim_id, results=[passed]))
        assert ended["was_standing"]
        assert not await sql.fetch("SELECT leases.work_of('rack-1')")
        assert (await sql.fetchrow(TOUCHED, ["conditions", "keys"]))["rows"] - before["rows"] < 50
