"""The limit on a user's bundles and evidence, and their retention."""

import hashlib

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1.job_pb2 import JOB_KIND_OBSERVE
from bedkeeper_common.callers import Service
from bedkeeper_dispatch import retention
from tests.support.hub import running_hub
from tests.support.waiting import eventually

SERVICES = (Service.LEASES, Service.INVENTORY, Service.DISPATCH)
NO_ADAPTER = {"gateway_adapter_address": "127.0.0.1:0"}
ENDED_JOBS = """
    INSERT INTO dispatch.jobs (job_id, request_digest, record, owner, bed, bundle_digest, is_open, needs_driver)
    SELECT gen_random_uuid(), '', '', 'ada', 'bed', '', n = 1, false FROM generate_series(1, 46) n;
    INSERT INTO dispatch.evidence
    SELECT job_id, encode(sha256(reply), 'hex'), reply, now() - interval '31 days'
    FROM dispatch.jobs, unnest(ARRAY['one', 'two']::bytea[]) reply
"""


async def test_a_user_at_the_limit_stores_no_new_bundle_and_starts_no_job(migrated_url):
    async with running_hub(migrated_url, *SERVICES, user_job_bytes=300, **NO_ADAPTER) as hub:
        ada, bob = await hub.add_user("ada"), await hub.add_user("bob")
        await (await hub.sql()).execute(ENDED_JOBS)  # 276 bytes of evidence.
        first = await ada.dispatch.PutBundle(content=b"a" * 30)
        with pytest.raises(errors.LimitExceeded, match="job prune"):
            await ada.dispatch.PutBundle(content=b"b")
        orchestrator = await hub.service(Service.ORCHESTRATOR, ada)
        with pytest.raises(errors.LimitExceeded, match="BEDKEEPER_USER_JOB_BYTES"):
            await orchestrator.dispatch.CheckOrder(order={"kind": JOB_KIND_OBSERVE})
        assert await ada.dispatch.PutBundle(content=b"a" * 30) == first
        assert (await bob.dispatch.PutBundle(content=b"b")).digest


async def test_a_retention_deletes_in_small_steps_and_keeps_every_job(migrated_url, monkeypatch):
    steps, clean = [], retention.JobCleaner.clean

    async def counted(cleaner):
        async for deleted in clean(cleaner):
            steps.append(deleted)
            yield deleted

    monkeypatch.setattr(retention.JobCleaner, "clean", counted)
    async with running_hub(migrated_url, *SERVICES, **NO_ADAPTER) as hub:
        sql = await hub.sql()
        await sql.execute(ENDED_JOBS)
        for number in range(12):
            await hub.admin.dispatch.PutBundle(content=bytes([number]))
        await sql.execute("UPDATE dispatch.bundles SET stored_at = now() - interval '31 days' WHERE content <> '\\x00'")
        await hub.start(Service.DISPATCH, job_retention="30d", **NO_ADAPTER)
        await eventually(lambda: len(steps) == 5)
        assert steps == [40, 40, 10, 10, 1]
        left = [await sql.fetchval(f"SELECT count(*) FROM dispatch.{name}") for name in ("jobs", "evidence", "bundles")]
        assert left == [46, 2, 1]


async def test_parts_are_checked_and_counted_with_files_and_a_hub_with_no_folder_says_so(migrated_url):
    whole = bytes(range(256)) * 4096 + b"end"
    digest, first, last = hashlib.sha256(whole).hexdigest(), whole[:-3], whole[-3:]
    async with running_hub(migrated_url, *SERVICES, user_job_bytes=3 * 2**20, **NO_ADAPTER) as hub:
        ada, bob, sql = await hub.add_user("ada"), await hub.add_user("bob"), await hub.sql()

        async def put(user, offset, content):
            part = {"digest": digest, "size": len(whole), "offset": offset, "content": content}
            return (await user.dispatch.PutBundlePart(**part)).is_stored

        for offset, content, problem in [(2**20, last, "in order"), (1, first, "multiple"), (0, b"short", "1 MiB")]:
            with pytest.raises(errors.InvalidArgument, match=problem):
                await put(bob, offset, content)
        assert not await put(bob, 0, first)
        with pytest.raises(errors.InvalidArgument, match="digest"):
            await put(bob, 2**20, b"bad")
        assert [await put(bob, 2**20, last), await put(bob, 0, first)] == [True, True]
        assert (
            await sql.fetchval("SELECT string_agg(content, '' ORDER BY position) FROM dispatch.bundle_parts") == whole
        )

        await sql.execute(ENDED_JOBS)
        job_id = await sql.fetchval(
            "INSERT INTO dispatch.copies (job_id, attempt, state, stored_bytes) "
            "SELECT job_id, 1, 'stored', 4e6 FROM dispatch.jobs LIMIT 1 RETURNING job_id::text"
        )
        with pytest.raises(errors.LimitExceeded, match="files"):
            await put(ada, 0, first)
        assert "BEDKEEPER_JOB_FILES" in (await hub.admin.dispatch.ListJobFiles(job_id=job_id)).problem
