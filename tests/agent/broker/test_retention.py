"""The size of the broker's log, and what it remembers of a deleted operation."""

import time
from contextlib import closing
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.broker.v1.broker_service_pb2 import ExecuteResponse, Operation
from bedkeeper_broker.journal import Journal
from bedkeeper_common.request_ids import RequestKey


async def send(journal, request_id):
    operation = Operation(user="ada", request_id=request_id, commands=["TRIG?"])
    serial = await journal.begin(operation, digest="d", key="k", token=1)
    await journal.finish(serial, ExecuteResponse(replies=["1"]), None)


async def test_old_operations_go_in_steps_and_free_their_room_but_are_never_sent_again(tmp_path, monkeypatch):
    with closing(Journal(tmp_path / "journal", bytes_per_user=400)) as journal:
        with monkeypatch.context() as patch:
            long_ago = time.time() - timedelta(days=31).total_seconds()
            patch.setattr(time, "time", lambda: long_ago)
            for number in range(60):
                await send(journal, f"old {number}")
            await journal.keep_refusal(RequestKey("ada", "old refusal", "d"), errors.NotFound("No."))
        await send(journal, "recent")
        await journal.keep_refusal(RequestKey("ada", "recent refusal", "d"), errors.NotFound("No."))
        with pytest.raises(errors.LimitExceeded, match="BEDKEEPER_BROKER_LOG_RETENTION"):
            await journal.require_room("ada")
        await journal.require_room("bob")

        assert [count async for count in journal.delete_old_operations(timedelta(days=30))] == [50, 10]
        assert [count async for count in journal.delete_expired_refusals()] == [1]
        await journal.require_room("ada")
        assert [each.request_id for _, each in await journal.operations("k", user="", before=0, limit=9)] == ["recent"]
        for spent in ("old 0", "recent refusal"):
            with pytest.raises(errors.RequestIdReused):
                await send(journal, spent)
