"""The list, `bed show`, search, JSON, the board and the metrics tell one story. The test speaks for the agent."""

import asyncio
import html
import json
import re
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from uuid import uuid4

import pytest

from bedkeeper import Client
from bedkeeper.api.leases.v1 import fitness_pb2 as fitness
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.contract.json_form import json_form
from bedkeeper.errors import Busy
from bedkeeper.transport.channels import Transport
from bedkeeper_common.callers import Service
from bedkeeper_common.http import serving_http
from bedkeeper_common.settings import ServerSettings
from bedkeeper_web import app
from tests.support.booking import bed, book, change, device, facts, manifest_of, publish, release, search
from tests.support.joined import an_endpoint, join
from tests.support.lab import Shell
from tests.support.leasing import HOUR
from tests.support.waiting import eventually, wait_until

BROKEN = "lb0: <b>no</b> answer"


def checked_bed(name, agent):
    ssh = {"host": f"{name}.example", "user": "admin", "secret": "key"}
    return bed(name, device("lb0", ssh=ssh, platform="linux"), device("c0", "client"), agent=agent)


async def check(agent, name, reason=""):
    async def claim():
        return (await agent.lab_host.ClaimDevices(unit=f"bed/{name}", claim_id=claim_id, duration=HOUR)).claim.keys

    claim_id, verdict = str(uuid4()), fitness.CHECK_VERDICT_FAILED if reason else fitness.CHECK_VERDICT_PASSED
    await eventually(claim, "a claim")
    result = {"keys": [f"bed/{name}/lb0"], "verdict": verdict, "reason": reason}
    other = {"keys": [f"bed/{name}/c0"], "verdict": fitness.CHECK_VERDICT_NOT_CHECKABLE}
    return partial(agent.lab_host.ReportClaim, claim_id=claim_id, devices=[{"result": result}, {"result": other}])


async def stop(hub, agent, name):
    async def is_in_doubt():
        return (await hub.admin.orchestrator.GetBed(bed=name)).status.health.in_doubt

    await hub.with_token("").agents.AnnounceAgent(agent_secret=agent.secret, endpoint=an_endpoint())
    await eventually(is_in_doubt, "the inventory to hear of it")


@pytest.fixture
def channel(hub):
    with Transport().channel(hub.addresses[Service.ORCHESTRATOR]) as channel:
        yield channel


@pytest.fixture
async def board(hub, channel):
    connect, settings = partial(Client, hub.addresses[Service.ORCHESTRATOR]), ServerSettings(listen="127.0.0.1:0")
    async with serving_http(app.create(connect, channel), settings.listen, settings) as port:
        tags = {}

        def read(path):
            """Asks as an open page does. None if the answer is that nothing has changed."""
            headers = {"Cookie": f"bedkeeper-{port}={hub.admin.token}", "If-None-Match": tags.get(path, "")}
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", path, headers=headers)
                page = connection.getresponse()
                assert page.status in (200, 304)
                tags[path] = page.headers["ETag"]
                return (
                    " ".join(
                        html.unescape(re.sub("(?s)<select.*?</select>|<[^>]*>", " ", page.read().decode())).split()
                    )
                    or None
                )

        yield lambda path: asyncio.to_thread(wait_until, partial(read, path), "the page to change", interval=0.25)


def shell_of(hub, actor):
    shell = Shell({"BEDKEEPER_ADDRESS": hub.addresses[Service.ORCHESTRATOR], "BEDKEEPER_TOKEN": actor.token})
    return partial(asyncio.to_thread, shell)


@pytest.mark.whole_lab
async def test_every_view_follows_a_bed_through_cleaning_ill_health_a_report_and_its_agents_absence(hub, alice, board):
    async def expect(state, health):
        """Gives the row, which is the same however it is read."""
        listed, shown = await alice.orchestrator.ListBeds(), await alice.orchestrator.GetBed(bed="a")
        runs.extend([found := await search(alice), await facts(alice, "a")])
        row = json_form(shown.status)
        assert shown.status == listed.beds[0] == runs[-1].result.facts.status
        assert shown.status in found.result.search.beds
        assert (row["availability"], row["health"]["state"]) == (state, health)
        assert bool(row["health"]["checked_at"]) == (health != "not_checked")
        metrics = await hub.apps[Service.ORCHESTRATOR].read_state()
        samples = {(each.name, *each.labels.values()): each.value for metric in metrics for each in metric.samples}
        assert samples["bedkeeper_beds", state] == 1 + (state == "free_in_records")
        assert samples["bedkeeper_beds_by_health", health] == 1 + (health == "not_checked")
        assert (("bedkeeper_bed_unhealthy", "a") in samples) == (health == "unhealthy")
        assert (("bedkeeper_bed_cleaning_seconds", "a") in samples) == (state == "cleaning")
        assert (samples["bedkeeper_oldest_check_seconds",] > 0) == (
            state == "free_in_records" and health != "not_checked"
        )
        return row

    agent, runs = await join(hub, "rack-1"), []
    as_alice, as_admin = shell_of(hub, alice), shell_of(hub, hub.admin)
    await publish(hub, manifest_of(checked_bed("a", "rack-1"), bed("b")))
    await expect("free_in_records", "not_checked")
    await (await check(agent, "a"))()
    finish_idle_check = await check(agent, "a")
    await expect("free_in_records", "healthy")
    await finish_idle_check()
    assert re.search(
        r"a +free +healthy, checked \d+ \w+ ago\nb +free +not checked", (await as_alice("bed", "list")).stdout
    )

    await release(alice, await book(alice, "a"))
    await expect("cleaning", "healthy")
    assert "a: cleaning since " in (await as_alice("bed", "show", "a")).stdout
    assert "a cleaning" in await board("/beds")
    await (await check(agent, "a"))()
    assert "a free" in await board("/beds")
    await (await check(agent, "a", BROKEN))()
    row = await expect("unhealthy", "unhealthy")
    assert BROKEN in row["health"]["reason"]
    assert json.loads((await as_alice("bed", "show", "a", "--json")).stdout)["health"] == row["health"]
    assert [each.bed for each in runs[-2].result.search.beds] == ["b", "a"]
    # This hub has no dispatch service, which spoils only its own part of the page.
    assert re.search("Jobs cannot be read now.*History.*became unhealthy", await board("/bed?name=A"))
    for text in ((await as_alice("search")).stdout, await board("/beds"), await board("/bed?name=a")):
        assert re.search(r"unhealthy,? (last )?checked \d+ \w+ ago", text)
        assert BROKEN in text

    await (await check(agent, "a"))()
    booked = await book(alice, "a")
    assert "until an admin" in (await as_alice("bed", "report", "a", "--reason", "it smokes")).stdout
    assert not (await expect("held", "unhealthy"))["free_at"]
    await release(alice, booked)
    await (await check(agent, "a"))()
    unfinished = await as_alice("bed", "check", "a", "--wait", "0.1s")
    assert (unfinished.returncode, "has not finished" in unfinished.stdout) == (3, True)
    assert (await expect("unhealthy", "unhealthy"))["health"]["needs_maintainer"]
    await as_admin("bed", "check", "a", "--wait", "0.1s")
    await (await check(agent, "a"))()
    await expect("free_in_records", "healthy")
    history = (await as_alice("lease", "history", "a")).stdout
    assert re.search(r"(?s)returned to use.*reported by alice \(.*it smokes.*became unhealthy \(.*no</b>", history)

    await stop(hub, agent, "a")
    await expect("free_in_records", "unknown")
    for text in ((await as_alice("bed", "show", "a")).stdout, await board("/beds")):
        assert re.search(r"unknown,? last checked \d+ \w+ ago", text)
        assert "rack-1 is absent" in text
        assert not re.search(r"\bhealthy", text)
    for run in runs:
        assert (await alice.orchestrator.ReplayRun(run_id=run.run_id)).identical


async def test_a_bed_that_is_moved_in_mid_reset_names_the_agent_that_it_waits_for(hub, alice):
    def served_by(agent):
        entry = checked_bed("a", agent)
        entry["devices"][0]["reset"] = ["restore"]
        return manifest_of(entry)

    old, _ = await join(hub, "rack-1"), await join(hub, "rack-2")
    await publish(hub, served_by("rack-1"))
    await (await check(old, "a"))()
    await release(alice, await book(alice, "a"))
    await check(old, "a")
    await publish(hub, served_by("rack-2"))

    async def health():
        found = (await alice.orchestrator.GetBed(bed="a")).status.health
        return found.reason and found

    assert "former agent rack-1" in (await eventually(health, "the move")).reason
    shown = (await shell_of(hub, hub.admin)("bed", "show", "a")).stdout
    assert re.search(r"(?s)Only maintenance can book it.*Next: keep its former agent rack-1 .* thaw a --force", shown)
    with pytest.raises(Busy, match="former agent rack-1"):
        await change(alice, acquire=Acquire(booking={"bed": "a"}, wait={"timeout": {"nanos": 200_000_000}}))


async def test_an_unhealthy_device_that_a_booking_does_not_take_is_named(hub, alice):
    agent, ssh = await join(hub, "rack-1"), {"host": "oven.example", "user": "admin", "secret": "key"}
    oven = device("oven", "chamber", access="shared-read", agent="rack-1", ssh=ssh)
    await publish(hub, manifest_of(bed("a", uses=["oven"]), shared=[oven]))

    async def claim():
        return (await agent.lab_host.ClaimDevices(unit="shared/oven", claim_id=claim_id, duration=HOUR)).claim.keys

    shell = shell_of(hub, alice)
    checking = asyncio.ensure_future(shell("bed", "check", "a"))
    while not checking.done():
        claim_id = str(uuid4())
        if keys := await claim():
            result = {"keys": keys, "verdict": fitness.CHECK_VERDICT_FAILED, "reason": "cold"}
            await agent.lab_host.ReportClaim(claim_id=claim_id, devices=[{"result": result}])
        await asyncio.wait([checking], timeout=0.4)
    assert checking.result().returncode == 1
    for done in (checking.result(), await shell("bed", "show", "a"), await shell("bed", "list")):
        assert "The shared device oven is unhealthy: cold" in done.stdout
    metrics = {each.name: each.samples for each in await hub.apps[Service.ORCHESTRATOR].read_state()}
    assert [each.labels for each in metrics["bedkeeper_shared_device_unhealthy"]] == [{"device": "oven"}]
    found = await search(alice)
    assert dict(found.result.search.beds[0].health.unhealthy_shared_devices) == {"oven": "cold"}
    assert (await alice.orchestrator.ReplayRun(run_id=found.run_id)).identical


async def test_a_bed_in_doubt_is_given_when_every_other_match_is_unhealthy(hub, alice, bob):
    absent, present = await join(hub, "rack-1"), await join(hub, "rack-2")
    await publish(hub, manifest_of(checked_bed("a", "rack-1"), checked_bed("b", "rack-2")))
    await stop(hub, absent, "a")
    await (await check(present, "b", BROKEN))()
    await release(alice, at_once := await book(alice))
    after_a_wait = await change(bob, acquire=Acquire(wait={"timeout": HOUR}))
    for booked in (at_once, after_a_wait):
        assert (booked.lease.label, booked.run.context.allow_doubt) == ("a", True)
        assert (await hub.admin.orchestrator.ReplayRun(run_id=booked.run.run_id)).identical
