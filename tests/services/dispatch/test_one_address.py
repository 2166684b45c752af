"""Everything works through one address, behind real nginx with TLS."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_service_pb2 import WatchEventsRequest
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import StartRunRequest
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2_grpc import OrchestratorServiceStub
from bedkeeper.transport.channels import Transport
from bedkeeper.transport.retries import Retries
from tests.support.gateway import PASSING, zipped
from tests.support.jobs import outcome
from tests.support.lab import CLEAN_ENV, Shell, read_until
from tests.support.nginx import behind_nginx
from tests.support.tools import PATH, ROOT, output_of, tool
from tests.support.waiting import wait_until

# In place of nginx's 60 s.
IDLE_TIMEOUT = timedelta(seconds=10)


def test_the_page_for_other_languages_works_and_silent_calls_outlast_the_idle_timeout(rig, tmp_path):
    tool("jq")
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/use/other-languages.md").read_text(), re.DOTALL))
    in_the_way, other = rig.admin.book("rig"), rig.admin.book("bed-a")
    with behind_nginx(rig.lab.alice, tmp_path, f"grpc_read_timeout {IDLE_TIMEOUT.seconds}s;") as alice:
        address, ca = alice.env["BEDKEEPER_ADDRESS"], alice.env["BEDKEEPER_CA"]
        listed = output_of(tool("grpcurl"), "-cacert", ca, address, "list")
        assert {"Orchestrator", "Identity", "Agent", "Document", "Instrument", "Lease", "Dispatch"} <= set(
            re.findall(r"(\w+)Service", listed)
        )
        page = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", script],
            env=CLEAN_ENV | alice.env | {"PATH": PATH, "BED": "rig"},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        with page, Transport(Path(ca)).channel(address) as channel:
            try:
                # Bare stubs, which do not call again.
                token = [("authorization", f"Bearer {alice.env['BEDKEEPER_TOKEN']}")]
                watch = LeaseServiceStub(channel).WatchEvents(WatchEventsRequest(key_prefix="lock/"), metadata=token)
                next(watch)
                acquire = {"booking": {"bed": "bed-a"}, "wait": {"timeout": timedelta(minutes=10)}}
                request = StartRunRequest(parameters={"bed_booking": {"acquire": acquire}})
                unary_wait = OrchestratorServiceStub(channel).StartRun.future(request, metadata=token)
                read_until(page, "Number 1 in the queue")
                wait_until(lambda: len(list(rig.admin.leases.queue())) == 2)
                time.sleep(IDLE_TIMEOUT.total_seconds() + 2)  # The silence itself.
                rig.admin.release(other)
                rig.admin.leases.lock("licence")
                assert unary_wait.result().lease.label == "bed-a"
                assert next(watch).events[0].keys == ["lock/licence"]

                rig.admin.release(in_the_way)
                said = read_until(page, "LEASE_EXPIRED")
                assert page.wait() == 0
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(page.pid, signal.SIGKILL)
    assert re.search("Held for 30s\nOUTCOME_ACCEPTED\nVERDICT_PASS.*\nEND_CAUSE_RELEASED\nLEASE_EXPIRED\n$", said), said
    assert rig.counts == (1, 1)


def test_the_client_uses_no_advertised_address_and_each_call_is_logged_once(rig, tmp_path):
    nowhere = {f"BEDKEEPER_ADVERTISE_{name}": "127.0.0.1:0" for name in ("IDENTITY", "INVENTORY", "LEASES", "DISPATCH")}
    with (
        rig.lab.replica("orchestrator", **nowhere) as (address, orchestrator),
        behind_nginx(Shell(rig.lab.admin.env | {"BEDKEEPER_ADDRESS": address}), tmp_path) as admin,
        admin.client(retry_for="0s") as lab,
    ):
        admin.ok("book", "bed-a")
        admin.ok("release", "bed-a")
        assert lab.documents.get("beds").content
        job = lab.jobs.wait(lab.jobs.submit(zipped(PASSING | {"large": os.urandom(5 * 2**20)}), "rig"))
        assert outcome(job) == "accepted"
        # More open streams than nginx allows by default must not hold up a heartbeat.
        with Transport(Path(admin.env["BEDKEEPER_CA"])).channel(admin.env["BEDKEEPER_ADDRESS"]) as channel:
            token = [("authorization", f"Bearer {admin.env['BEDKEEPER_TOKEN']}")]
            watch = LeaseServiceStub(channel).WatchEvents
            watches = [watch(WatchEventsRequest(), metadata=token, timeout=60) for _ in range(140)]
            assert all(next(each).cursor for each in watches)

        with pytest.raises(errors.NotFound) as refusal:
            rig.admin.documents.get("no-such-document")
        trace_id = refusal.value.metadata["trace_id"]
        wait_until(lambda: rig.lab.log("inventory").count(trace_id) == 1)
        assert trace_id not in rig.lab.log("orchestrator")

        # nginx's own 502 does not say whether the request was passed on.
        orchestrator.kill()
        orchestrator.wait()
        with pytest.raises(errors.OutcomeUnknown):
            lab.leases.lock("licence")
        with admin.client(retry_for="0s") as newcomer, pytest.raises(errors.Unavailable):
            newcomer.leases.lock("licence")


def test_a_request_that_is_too_large_for_the_proxy_is_a_refusal_that_names_the_limit(rig, tmp_path):
    with behind_nginx(rig.lab.admin, tmp_path, body_limit="1m") as admin, admin.client() as lab:
        for send in (
            lambda: lab.documents.put("beds", bytes(2**21)),
            lambda: lab.jobs.submit(zipped(PASSING | {"large": os.urandom(2**21)}), "rig"),
        ):
            with pytest.raises(errors.LimitExceeded, match="client_max_body_size") as refusal:
                send()
        assert not list(lab.leases.live())

    # The proxy knows nothing of an earlier try that got through.
    retries = Retries("an-id")
    retries.pause_or_raise(errors.OutcomeUnknown("Lost."), float("inf"))
    with pytest.raises(errors.OutcomeUnknown, match="413"):
        retries.pause_or_raise(refusal.value, float("inf"))
