"""The manifest's keys for agents, and each agent's assignment."""

import json

import pytest
import yaml

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import assignment_pb2 as api
from bedkeeper_common.callers import Service
from bedkeeper_inventory.assignments import assignments_of
from bedkeeper_inventory.facts import declared_facts
from bedkeeper_inventory.manifest.importing import import_bed
from bedkeeper_inventory.manifest.new_keys import cover_for
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from tests.support.booking import AGENT_LAB, bed, device, manifest_of, publish
from tests.support.hub import running_hub

SSH = {"host": "lb0.lab.example", "user": "admin", "secret": "lab-key"}
PDU = {"pdudaemon": "http://pdu.lab.example", "pdu": "p", "outlet": 3}
CHANGE = {"devices": ["lb0"], "commands": ["go"]}


def read(content):
    return read_manifest(content, report := Report()), report


def one_device(**fields):
    return manifest_of(bed("a", device("lb0", **{"ssh": SSH} | fields), agent="rack-1"))


def one_bed(**fields):
    return manifest_of(bed("a", device("lb0", ssh=SSH), device("c0", "client"), **{"agent": "rack-1"} | fields))


def test_each_agent_gets_its_own_part():
    manifest, report = read(AGENT_LAB)
    assert (report.problems, report.warnings) == ([], [])
    first, second = (assignments_of(manifest)[name] for name in ("rack-1", "rack-2"))
    [bed_a] = first.beds
    lb, server, board, core, _ = bed_a.devices
    assert lb.ssh == api.SshLogin(host="lb0.lab.example", port=22, user="admin", secret="lab-key")
    assert (lb.path, lb.console.url) == ("bed/bed-a/lb0", "socket://console.lab.example:7001")
    assert lb.power.pdudaemon == api.PdudaemonPower(url="http://pdu.lab.example:16421", pdu="pdu-1", outlet="3")
    assert (lb.build_probe.command, lb.address_probe.command) == ("haproxy -v", "ip -o address show")
    assert (lb.health, lb.reset) == (["pidof haproxy"], ["lb-restore"])
    assert (server.error_pattern, server.HasField("address_probe")) == ("^FATAL ", False)
    assert server.power.redfish == api.RedfishPower(
        url="https://bmc0.lab.example", system="1", user="root", secret="bmc"
    )
    assert (board.power.supply.instrument_key, board.power.supply.on_commands) == ("shared/psu/ch1", ["OUTP CH1,ON"])
    assert (board.console.baud, board.power.off_time.seconds, bed_a.runner.time_limit.seconds) == (9600, 2, 7200)
    assert bed_a.changes["install-build"].parameters == {"build": r"[\w.+-]+"}
    assert [each.key for each in first.instruments] == ["shared/psu/ch1", "shared/psu/ch2"]
    assert [field.name for field, _ in core.ListFields()] == ["facts", "path"]
    assert (second.beds, second.shared[0].ssh.enable_secret, second.shared[0].ssh.old_algorithms) == (
        [],
        "core-enable",
        True,
    )


def test_facts_say_what_is_offered_and_not_how():
    facts = declared_facts(read(AGENT_LAB)[0].bed("bed-a"))
    assert facts.agent == "rack-1"
    assert [(each.agent, each.has_ssh, each.has_console, each.has_power) for each in facts.devices] == [
        ("rack-1", True, True, True),
        ("rack-1", True, False, True),
        ("rack-1", False, True, True),
        ("rack-2", True, False, True),
        ("", False, False, False),
    ]
    assert [each.name for each in facts.devices if each.has_connection] == ["psu"]
    assert "lab-key" not in str(facts)
    assert "lab.example" not in str(facts)


MISTAKES = [
    (one_bed(agent="Rack 1"), "/agent", "not an agent's name"),
    (one_device(platform="cisco"), "/platform", "cisco_ios"),
    (one_device(ssh="admin@lb0"), "/ssh", "not a login"),
    (one_device(ssh=SSH | {"host": "lb0:22"}), "/ssh/host", "not a host name"),
    (one_device(ssh=SSH | {"host": "192.0.2.010"}), "/ssh/host", "not a host name"),
    (one_device(ssh=SSH | {"port": 70000}), "/ssh/port", "not a port"),
    (one_device(ssh=SSH | {"secret": None}), "/ssh/secret", "missing"),
    (one_device(ssh=SSH | {"old_algorithms": "maybe"}), "/old_algorithms", "true, false"),
    (one_device(ssh=SSH | {"enable_secret": "e"}), "/ssh", "have `enable`"),
    (one_device(console="/dev/../var/lib/agent/secrets/lab-key"), "/console", "not a serial port"),
    (one_device(console="/dev/fd/3"), "/console", "not a serial port"),
    (one_device(console="spy:///dev/ttyS0?file=/tmp/x"), "/console", "not a URL"),
    (one_device(console="socket://host"), "/console", "a port"),
    (one_device(power=PDU | {"program": "x"}), "/power", "exactly one"),
    (one_device(power=PDU | {"outlet": None}), "/outlet", "missing"),
    (one_device(power=PDU | {"off_time": 5}), "/off_time", "no unit"),
    (one_device(power={"redfish": "https://bmc", "secret": "s"}), "/user", "missing"),
    (one_device(power={"redfish": "https://bmc/other"}), "/redfish", "path"),
    (one_device(power={"supply": "psu"}), "/supply", "no device"),
    *((one_device(power={"program": x}), "/program", "never a path") for x in ("/bin/sh", "../x", "sh -c id", "..")),
    (one_device(power={"program": "relay", "outlet": "--exec=x"}), "/outlet", "not one word"),
    (one_device(probes={"build": {"command": "v", "pattern": "v"}}), "/pattern", "0 groups"),
    (one_device(probes={"build": {"command": "v", "pattern": "("}}), "/pattern", "not a regular expression"),
    (one_device(error_pattern="x|"), "/error_pattern", "every line"),
    (one_device(ssh=None, console="/dev/ttyS1", reset=["x"]), "/reset", "Without ssh"),
    (one_device(check_time_limit="3m"), "/check_time_limit", "out of range"),
    (one_device(reset_time_limit="0s"), "/reset_time_limit", "out of range"),
    (one_device(reset_reboot_wait="1m"), "/reset_reboot_wait", "Without reset"),
    (one_device(health={"a": "b"}), "/health", "where a list belongs"),
    (one_bed(changes={"x": CHANGE | {"devices": ["lb1"]}}), "/devices/0", "Did you mean 'lb0'"),
    (one_bed(changes={"x": CHANGE | {"devices": ["c0"]}}), "/devices/0", "no login to c0"),
    (one_bed(changes={"x": CHANGE | {"commands": ["go $build"]}}), "/commands", "not under parameters"),
    (one_bed(changes={"x": CHANGE | {"image_folder": "/tmp; reboot"}}), "/image_folder", "no plain path"),
    (one_bed(changes={"x": CHANGE | {"commands": []}}), "/commands", "no commands"),
    *((one_bed(runner={key: "x"}), f"/{key}", "Remove it") for key in ("user", "isolation", "share_keys")),
    *((one_bed(runner={"env": {key: "/x"}}), f"/{key}", "cannot") for key in ("LD_PRELOAD", "PATH", "PYTHONPATH")),
    *((one_bed(runner={"command": ["cat", x]}), "/command/1", "cannot show") for x in ("/home", "/usr/../root", "/")),
    (one_bed(runner={"file": "../x"}), "/file", "plain file name"),
    (AGENT_LAB.replace(b"broker: rack-1", b"broker: other"), "/supply", "not an instrument of rack-1"),
    (AGENT_LAB.replace(b"supply: psu,", b"supply: psu/ch2,"), "/supply", "not a channel"),
    (AGENT_LAB.replace(b'"on":', b"_a:").replace(b'"off":', b"_b:"), "/on", "both on and off"),
]


@pytest.mark.parametrize(("content", "place", "words"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_one_problem_with_its_place(content, place, words):
    [problem] = read(content)[1].problems
    assert problem.pointer.endswith(place)
    assert words in f"{problem.message} {problem.fix}"


TYPED = [
    *(one_device(ssh=SSH | {key: "hunter2"}) for key in ("password", "Enable-Password", "enable", "passphrase", "key")),
    one_device(ssh=SSH | {"secret": "hunter2!"}),
    one_device(ssh=SSH | {"password:hunter2": None}),
    one_device(ssh=SSH | {"host": "admin:hunter2@lb0"}),
    one_device(password="hunter2"),
    one_device(connection={"broker": "r", "serial": "rfc2217://me:hunter2@host:7"}),
    one_device(console="telnet://admin:hunter2@host:23"),
    one_device(power={"redfish": "https://root:hunter2/x@bmc"}),
    one_device(power=PDU | {"pdudaemon": "http://pdu?token=hunter2"}),
    one_bed(changes={"x": CHANGE | {"commands": ["copy ftp://me:hunter2@host/$x flash:"]}}),
    one_bed(runner={"env": {"DB_PASSWORD": "hunter2"}}),
    manifest_of(bed("no-agent", device("lb0", ssh={"password": "hunter2"}))),
    AGENT_LAB + b"# -----BEGIN OPENSSH PRIVATE KEY----- hunter2\n",
    (AGENT_LAB.decode() + "_key: -----BEGIN RSA PRIVATE KEY----- hunter2\n").encode("utf-16"),
    *(AGENT_LAB.replace(b"secret: bmc", b"password: " + each) for each in (b"*hunter2", b"@hunter2", b"[hunter2")),
]


@pytest.mark.parametrize("content", TYPED, ids=range(len(TYPED)))
def test_a_typed_secret_is_refused_and_not_shown(content):
    _, report = read(content)
    assert report.problems
    assert "hunter2" not in str(report)


def test_a_change_may_be_about_a_password():
    change = {"devices": "LB0", "commands": "a\n b ftp://me:$password@host\n", "parameters": {"password": ".+"}}
    manifest, report = read(one_bed(changes={"set-password": change}))
    assert report.problems == []
    read_change = manifest.bed("a").changes["set-password"]
    assert (read_change.devices, read_change.commands) == (["lb0"], ["a", "b ftp://me:$password@host"])


OWN_USES = [
    ({}, {"platform": "x86", "console": "rack 3, port 4", "power": "300 W", "ssh": "yes"}, True),
    ({}, {"SSH": True, "ssh": "yes"}, False),
    ({"agent": "jenkins-3", "runner": "docker", "changes": ["new fans"]}, {"platform": "arm", "health": "ok"}, True),
    ({"agent": {"label": "lab"}}, {"agent": "snmp", "reset": {"button": 2}}, True),
    ({"agent": "bob"}, {"console": "rack 3, port 4"}, False),
    ({"agent": "bob"}, {"console": "/dev/ttyS0"}, False),
    ({}, {"ssh": {"user": "admin", "password": "hunter2"}}, False),
]


@pytest.mark.parametrize(("of_bed", "of_device", "is_accepted"), OWN_USES)
def test_a_manifest_that_used_the_keys_for_something_else_keeps_its_facts(of_bed, of_device, is_accepted):
    content = manifest_of(bed("a", device("lb0", **of_device), device("lb1", **of_device), **of_bed))
    plain, _ = read(manifest_of(bed("a", device("lb0"), device("lb1"))))
    stored = read_manifest(content, Report(is_of_stored_file=True))
    assert declared_facts(stored.bed("a")) == declared_facts(plain.bed("a"))
    _, report = read(content)
    assert (not report.problems) == is_accepted
    assert report.problems or report.warnings


def two_beds(one, other, agent="rack-1"):
    return manifest_of(bed("a", device("x", **one), agent="rack-1"), bed("b", device("y", **other), agent=agent))


SAME = [
    ({"ssh": SSH}, {"ssh": SSH | {"host": "LB0.lab.example.", "port": "022", "user": "root"}}),
    ({"console": "socket://cs.example:7001"}, {"console": "TELNET://CS.example:7001/"}),
    ({"console": "/dev/ttyUSB0"}, {"console": {"port": "/dev/./ttyUSB0", "baud": 9600}}),
    ({"power": PDU}, {"power": PDU | {"pdudaemon": "http://PDU.lab.example:80/", "outlet": "03"}}),
    (
        {"power": {"redfish": "https://b.example", "system": 1}},
        {"power": {"redfish": "http://b.example/redfish/v1/Systems/1"}},
    ),
    ({"power": {"program": "relay", "outlet": 1}}, {"power": {"program": "relay", "outlet": 1}}),
]


@pytest.mark.parametrize(("one", "other"), SAME)
def test_one_endpoint_console_or_outlet_is_one_device(one, other):
    [problem] = read(two_beds(one, other))[1].problems
    assert problem.pointer == f"/beds/1/devices/0/{next(iter(other))}"
    assert "same hardware as" in problem.message
    (before, _), (after, _) = read(two_beds(one, {})), read(two_beds({}, other))
    [moved] = cover_for(before, after, []).renamings
    assert (moved.old_keys, moved.new_keys) == (["bed/a/x"], ["bed/b/y"])


def test_a_console_is_not_also_an_instrument():
    content = two_beds({"connection": {"broker": "rack-1", "visa": "ASRL/dev/ttyS1::INSTR"}}, {"console": "/dev/ttyS1"})
    [problem] = read(content)[1].problems
    assert "the connection of a/x" in problem.message


@pytest.mark.parametrize(("host", "problems"), [("127.0.0.1", 0), ("192.0.2.1", 1), ("lb0.lab.example", 1)])
def test_only_what_is_on_a_lab_host_itself_differs_from_one_agent_to_the_next(host, problems):
    same = {"ssh": SSH | {"host": host}, "console": "/dev/ttyUSB0", "power": {"program": "relay"}}
    assert len(read(two_beds(same, same, agent="rack-2"))[1].problems) == problems


def test_an_export_cannot_change_how_a_device_is_reached():
    export = {"agent": "other", "devices": [device("lb0", ssh=SSH | {"host": "elsewhere"}, product="X")]}
    _, manifest = import_bed(json.dumps(export).encode(), "bed-a", AGENT_LAB, Report())
    lb = manifest.bed("bed-a").devices[0]
    assert (lb.product, lb.agent, lb.served.ssh.host) == ("X", "rack-1", "lb0.lab.example")


async def test_an_assignment_is_sent_only_when_it_has_changed(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY) as hub:
        get = (await hub.service(Service.ORCHESTRATOR)).assignments.GetAssignment
        empty = await get(agent="Rack-1")
        assert (empty.assignment.agent, empty.assignment.beds) == ("rack-1", [])
        await publish(hub, AGENT_LAB)
        first = await get(agent="Rack-1", known_digest=empty.digest)
        assert [each.name for each in first.assignment.beds] == ["bed-a"]
        tree = yaml.safe_load(AGENT_LAB)
        tree["beds"][1]["labels"] = {"site": "north"}
        await publish(hub, json.dumps(tree).encode())
        same = await get(agent="rack-1", known_digest=first.digest)
        assert (same.digest, same.HasField("assignment")) == (first.digest, False)
        await publish(hub, AGENT_LAB.replace(b"port: 22", b"port: 2222"))
        changed = await get(agent="rack-1", known_digest=first.digest)
        assert changed.assignment.beds[0].devices[0].ssh.port == 2222
        with pytest.raises(errors.NotAvailableToYou):
            await hub.admin.assignments.GetAssignment(agent="rack-1")


def test_a_shared_device_with_channels_cannot_have_a_reset():
    card = device("card", "can-interface", agent="rack-1", ssh=SSH, reset=["wipe"])
    assert read(manifest_of(bed("a"), shared=[card]))[1].problems == []
    [problem] = read(manifest_of(bed("a"), shared=[card | {"channels": ["ch0", "ch1"]}]))[1].problems
    assert "would disturb the others" in problem.message
