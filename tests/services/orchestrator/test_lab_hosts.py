"""A lab host can affect only its own devices, and learns nothing about the others."""

import pytest

from bedkeeper import errors
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_INSTRUMENTS
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ShortLeaseTerms
from bedkeeper_common.callers import Service
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_identity import bootstrap
from tests.support.booking import bed, book, device, manifest_of, publish
from tests.support.hub import Actor
from tests.support.lab_hosts import joined, served_bed
from tests.support.leasing import HOUR, current, held_keys

OWN, FOREIGN, SUPPLY, METER = "bed/a/lb0", "bed/b/lb0", "bed/b/psu", "shared/dmm"


def manifest(agent_of_a="rack-1"):
    def wired(name, **fields):
        return device(name, name, connection={"broker": "rack-1", "serial": f"/dev/{name}"}, **fields)

    beds = served_bed("a", agent_of_a), served_bed("b", "rack-2", wired("psu")), bed("c")
    return manifest_of(*beds, shared=[wired("dmm", access="time-shared")])


@pytest.fixture
async def racks(hub, tmp_path):
    await publish(hub, manifest())
    return [await joined(hub, name, tmp_path) for name in ("rack-1", "rack-2")]


async def test_a_host_sees_pins_and_freezes_only_its_own_devices(hub, alice, racks):
    one, two = (rack.lab_host for rack in racks)
    a, b, c = [(await book(alice, name)).lease for name in "abc"]
    assignment = (await one.ReadAssignment()).assignment
    assert [each.name for each in assignment.beds] == ["a"]
    assert not (await one.ReadAssignment(known_digest=assignment.digest)).HasField("assignment")
    view = await one.ReadLeases(lease_id=c.lease_id)
    assert [state.key for state in view.keys] == [OWN, SUPPLY]
    assert sorted(key for lease in view.leases for key in lease.keys) == [OWN, SUPPLY]
    assert not (await one.ReadLeases(keys=["bed/c/lb0"], lease_id=c.lease_id)).leases

    for lease, key in ((b, FOREIGN), (c, "bed/c/lb0"), (c, OWN)):
        with pytest.raises(errors.NotFound):
            await one.PinDevice(lease_id=lease.lease_id, holder="alice", key=key, pin_id="p")
        with pytest.raises(errors.NotFound):
            await one.CheckHolder(lease_id=lease.lease_id, holder="alice", keys=[key])
    with pytest.raises(errors.FencingStale):
        await one.PinDevice(lease_id=a.lease_id, holder="bob", key=OWN, pin_id="p")
    await one.PinDevice(lease_id=a.lease_id, holder="alice", key=OWN, pin_id="p")
    with pytest.raises(errors.NotAvailableToYou):
        await two.UnpinDevice(key=OWN, pin_id="p", freeze_reason="not mine")
    await two.UnpinDevice(key=OWN, pin_id="none", freeze_reason="not mine")
    for call in (racks[0].leases.ListKeys, racks[0].leases.ReadKeys, alice.lab_host.ReadLeases, alice.leases.ReadKeys):
        with pytest.raises(errors.NotAvailableToYou):
            await call()

    await publish(hub, manifest("rack-2"))
    assert not (await one.ReadAssignment(known_digest=assignment.digest)).assignment.beds
    with pytest.raises(errors.NotFound):
        await one.PinDevice(lease_id=a.lease_id, holder="alice", key=OWN, pin_id="p")
    [state] = (await one.ReadLeases(keys=[OWN])).keys
    assert (len(state.pins), len(state.freezes)) == (1, 0)
    await one.UnpinDevice(key=OWN, pin_id="p", freeze_reason="it may be live")
    assert not (await one.ReadLeases(keys=[OWN])).keys
    [state] = (await two.ReadLeases(keys=[OWN])).keys
    assert ([freeze.actor for freeze in state.freezes], len(state.pins)) == (["agent:rack-1"], 0)
    for _ in range(2):
        await one.UnpinDevice(key=SUPPLY, pin_id="lost in a restore", is_broker=True, freeze_reason="it may be live")
    assert len((await one.ReadLeases(keys=[SUPPLY])).keys[0].freezes) == 1


async def test_a_short_lease_needs_the_users_ticket_for_this_host_and_only_it_can_be_released(hub, alice, racks):
    one, two = (rack.lab_host for rack in racks)
    ida = await hub.add_user("ida", features=[FEATURE_INSTRUMENTS])
    ticket, for_two = [(await ida.agents.IssueTicket(agent=name)).ticket for name in ("rack-1", "rack-2")]
    terms = ShortLeaseTerms(key=METER, duration=HOUR, request_id="first")
    for host, shown, key, refusal in (
        (one, ida.token, METER, errors.Unavailable),
        (one, for_two, METER, errors.Unavailable),
        (two, for_two, METER, errors.NotFound),
        (one, ticket, SUPPLY, errors.NotAvailableToYou),
    ):
        with pytest.raises(refusal):
            await host.AcquireShortLease(ticket=shown, terms=ShortLeaseTerms(key=key, duration=HOUR))
    lease = (await one.AcquireShortLease(ticket=ticket, terms=terms)).lease
    assert lease.holder == "ida"
    await two.ReleaseShortLease(lease_id=lease.lease_id, terms=terms)
    await two.ReleaseShortLease(user="ida", terms=terms)
    assert await held_keys(alice) == [METER]
    await one.ReleaseShortLease(user="ida", terms=terms)
    assert await held_keys(alice) == []

    booking = (await book(alice, "b")).lease
    await one.ReleaseShortLease(lease_id=booking.lease_id, terms=ShortLeaseTerms(key=SUPPLY))
    assert not (await current(alice, booking)).HasField("ending")


async def test_a_lone_brokers_token_is_good_for_its_instruments_alone_and_the_unscoped_one_for_nothing(
    hub, alice, racks
):
    token = await bootstrap.broker_token(DatabaseSettings(database_url=hub.database_url), "Rack-1")
    broker, lease = hub.with_token(token), (await book(alice, "a")).lease
    assignment = (await broker.lab_host.ReadAssignment()).assignment
    assert (list(assignment.beds), {each.key for each in assignment.instruments}) == ([], {SUPPLY, METER})
    with pytest.raises(errors.NotFound):
        await broker.lab_host.PinDevice(lease_id=lease.lease_id, holder="alice", key=OWN, pin_id="p")
    await racks[0].lab_host.PinDevice(lease_id=lease.lease_id, holder="alice", key=OWN, pin_id="p")
    await broker.lab_host.UnpinDevice(key=OWN, pin_id="p")
    assert (await racks[0].lab_host.ReadLeases(keys=[OWN])).keys[0].pins

    as_admin = Actor(hub.channels, token, hub.admin.user, acts_for_user=True)
    for call in (as_admin.leases.ListLeases, as_admin.instruments.AnnounceBroker, as_admin.identity.IssueToken):
        with pytest.raises(errors.NotAvailableToYou):
            await call()
    terms = ShortLeaseTerms(key=METER, duration=HOUR)
    for_the_agent, own = [await hub.admin.agents.IssueTicket(agent="rack-1", is_lone_broker=each) for each in (0, 1)]
    with pytest.raises(errors.Unavailable, match="ticket"):
        await broker.lab_host.AcquireShortLease(ticket=for_the_agent.ticket, terms=terms)
    assert (await broker.lab_host.AcquireShortLease(ticket=own.ticket, terms=terms)).lease.holder == "admin"

    await hub.admin.identity.RevokeTokens(user="broker:rack-1")
    await hub.refresh_trust()
    with pytest.raises(errors.Unauthenticated, match="revoked"):
        await broker.lab_host.ReadLeases()
    unscoped = await hub.service(Service.BROKER, alice)
    for call in (unscoped.leases.ListKeys, unscoped.identity.GetTrust, unscoped.instruments.AnnounceBroker):
        with pytest.raises(errors.Unauthenticated, match="service-token broker --name NAME"):
            await call()
