"""Reading manifests: as people save them, with mistakes, and past the limits."""

import json

import pytest
import yaml

from bedkeeper.api.inventory.v1.instrument_pb2 import Resource
from bedkeeper.errors import LimitExceeded
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from tests.support.booking import LAB, bed, device, manifest_of

TEXT = LAB.decode()
HEAD = "schema: test-bed-manifest@1\n"


def read(content):
    report = Report()
    manifest = read_manifest(content if isinstance(content, bytes) else content.encode(), report)
    return manifest, report


def clean(content):
    manifest, report = read(content)
    assert (report.problems, report.warnings) == ([], [])
    return manifest


def replaced(*pairs):
    text = TEXT
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


SAVED = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "trailing spaces": TEXT.replace("\n", "  \n"),
    "document markers": f"---\n{TEXT}\n---\n",
    "JSON": json.dumps(yaml.safe_load(TEXT)),
    "JSON with tabs and a mark": json.dumps(yaml.safe_load(TEXT), indent="\t").encode("utf-8-sig"),
    "JSON in UTF-16": json.dumps(yaml.safe_load(TEXT)).encode("utf-16"),
    "keys in other case": replaced(
        ("name:", "Name:"), ("ipv4", "IPv4"), ("beds:", "BEDS:"), ("safe_state", "Safe-State")
    ),
    "values in other case": replaced(
        ("load-balancer", "Load Balancer"),
        ("type: router", "type: 路由器"),
        ("tcp", "TCP"),
        ("db8", "DB8"),
        ("shared-read", "Shared_Read"),
        ("host: server0", "host: SERVER0"),
        ("can-card/ch0", "CAN-Card/CH0"),
    ),
    "stray spaces": replaced(
        ("name: bed-a", "name: ' bed-a\N{NO-BREAK SPACE}'"),
        ("192.0.2.10/26", "' 192.0.2.10 / 26 '"),
        ("192.0.2.1-192.0.2.12", "192.0.2.1 - 192.0.2.12"),
        ("can-card/ch1", "can-card / ch1"),
    ),
    "null lists": replaced(("  - name: bed-d\n", "  - name: bed-d\n    services:\n    reserved: null\n    uses: ~\n")),
    "netmasks": replaced(
        ("192.0.2.10/26", "192.0.2.10/255.255.255.192"), ("198.51.100.1/24", "198.51.100.1 255.255.255.0")
    ),
    "one item for a list": replaced(("[203.0.113.140/25]", "203.0.113.140/25")),
    "ignored keys": replaced(("  - name: bed-d\n", "  - name: bed-d\n    _id: 4\n    note: new\n")),
    "merge keys": replaced(
        ("beds:\n", "_lb: &lb {name: other, type: load-balancer}\nbeds:\n"),
        ("name: lb0, type: load-balancer", "<<: *lb, name: lb0"),
    ),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_manifest_as_people_save_it_reads_as_the_clean_one(content):
    assert clean(content) == clean(LAB)


@pytest.mark.parametrize("typed", ["10.10", "007", "no", "1e3", "2026-01-01", "0x1F", "12:30"])
def test_names_builds_and_labels_are_text_as_typed(typed):
    devices = f"[{{name: {typed}, type: dut, installed: {{build: {typed}}}}}]"
    found = clean(f"{HEAD}beds: [{{name: {typed}, labels: {{{typed}: {typed} }}, devices: {devices}}}]").bed(typed)
    assert (found.name, found.labels, found.devices[0].build) == (typed, {typed: typed}, typed)


def test_a_json_number_keeps_its_spelling():
    assert (
        clean(manifest_of(bed("a", device("d", build="X"))).replace(b'"X"', b"10.10")).bed("a").devices[0].build
        == "10.10"
    )


def test_names_in_any_script_match_in_any_case_and_normal_form():
    found = clean(manifest_of(bed("Prüfstand-𠮷", device("ΣΟΦΟΣ")))).bed("PRU\N{COMBINING DIAERESIS}FSTAND-𠮷")
    assert (found.name, found.devices[0].keys) == ("Prüfstand-𠮷", ("bed/prüfstand-𠮷/σοφοσ",))


LB = device("lb", ipv4=["192.0.2.1/26"])
SERVICE = {"host": "lb", "ip": "192.0.2.1", "proto": "tcp", "port": 80}
AT = "/beds/0"
LINE = f"{AT}/devices/0/connection"


def connected(channels=(), **connection):
    return manifest_of(bed("a", device("d", channels=channels, connection={"broker": "rack"} | connection)))


MISTAKES = [
    (connected(), LINE, "exactly one"),
    (connected(serial="/dev/ttyS0", visa="GPIB::1"), LINE, "exactly one"),
    (connected(serial="/dev/ttyS0", broker=None), f"{LINE}/broker", "missing"),
    (connected(serial="/dev/ttyS0", baud="9k6"), f"{LINE}/baud", "9600"),
    (connected(serial="/dev/ttyS0", termination="nul"), f"{LINE}/termination", "crlf"),
    (connected(serial="/dev/ttyS0", data_bits=9), f"{LINE}/data_bits", "7, 8"),
    (connected(visa="GPIB::1", parity="odd"), f"{LINE}/parity", "Only a serial line"),
    (connected(serial="/dev/ttyS0", timeout=5), f"{LINE}/timeout", "no unit"),
    (connected(serial="/dev/ttyS0", timeout="1h"), f"{LINE}/timeout", "at most 10m"),
    (connected(can="socketcan"), f"{LINE}/channel", "missing"),
    (connected(can="socketcan", channel="can0", ids="100-200"), f"{LINE}/ids", "0x100-0x1FF"),
    (connected(["x", "y"], can="socketcan", channel="can0"), LINE, "same frame ids"),
    (manifest_of(bed("a"), bed("A")), "/beds/1/name", "already at /beds/0/name"),
    (manifest_of(bed("a/b")), f"{AT}/name", "holds a '/'"),
    (manifest_of(bed("a\0")), f"{AT}/name", "control character"),
    (manifest_of(bed("\ud800")), f"{AT}/name", "control character"),
    (manifest_of(bed("a" * 129)), f"{AT}/name", "over 128"),
    (manifest_of(bed(None)), f"{AT}/name", "missing"),
    (manifest_of("a"), AT, "not a bed"),
    (manifest_of(bed("a", device("d"), device("D"))), f"{AT}/devices/1/name", "already at"),
    (manifest_of(bed("a", {"name": "d"})), f"{AT}/devices/0/type", "missing"),
    (manifest_of(bed("a", device("d", ipv4=["192.0.2.1"]))), f"{AT}/devices/0/ipv4/0", "no prefix"),
    (manifest_of(bed("a", device("d", ipv4=["192.0.2.1/33"]))), f"{AT}/devices/0/ipv4/0", "not a prefix"),
    (manifest_of(bed("a", device("d", ipv4=["192.0.2.01/24"]))), f"{AT}/devices/0/ipv4/0", "not an IP"),
    (manifest_of(bed("a", device("d", ipv4=["2001:db8::1/64"]))), f"{AT}/devices/0/ipv4/0", "Move it to ipv6"),
    (manifest_of(bed("a", device("d", ipv6=["::ffff:192.0.2.1/120"]))), f"{AT}/devices/0/ipv6/0", "as 192.0.2.1"),
    (manifest_of(bed("a", LB, device("d", ipv4=["192.0.2.1/24"]))), f"{AT}/devices/1/ipv4/0", "also on lb"),
    (manifest_of(bed("a", device("d", access="mine"))), f"{AT}/devices/0/access", "time-shared"),
    (manifest_of(bed("a", device("d", channels=["c", "C"]))), f"{AT}/devices/0/channels/1", "already at"),
    (manifest_of(bed("a", device("d", installed="R1"))), f"{AT}/devices/0/installed", "mapping"),
    (manifest_of(bed("a", LB, services=[SERVICE | {"host": "lb0"}])), f"{AT}/services/0/host", "Did you mean 'lb'"),
    (manifest_of(bed("a", LB, services=[SERVICE | {"proto": "ftp"}])), f"{AT}/services/0/proto", "tcp, udp"),
    (manifest_of(bed("a", LB, services=[SERVICE | {"port": 70000}])), f"{AT}/services/0/port", "65535"),
    (manifest_of(bed("a", LB, reserved=["192.0.2.9-192.0.2.2"])), f"{AT}/reserved/0", "lower first"),
    (manifest_of(bed("a", LB, reserved=["192.0.2.9/28"])), f"{AT}/reserved/0", "192.0.2.9 or 192.0.2.0/28"),
    (manifest_of(bed("a", uses=["oven"])), f"{AT}/uses/0", "No shared device"),
    (
        manifest_of(bed("a", uses=["can/x"]), shared=[device("can", "can", channels=["c"])]),
        f"{AT}/uses/0",
        "no channel",
    ),
    (manifest_of(bed("a", LB, uses=["r"]), shared=[LB | {"name": "r"}]), f"{AT}/uses/0", "also on lb"),
    (manifest_of(bed("a", labels={"a/b": {"x": "y"}})), f"{AT}/labels/a~1b", "text belongs"),
    (manifest_of(bed("a", Name="b")), f"{AT}/Name", "repeated"),
    (manifest_of(bed("a", other="b")).replace(b"other", b"name"), f"{AT}/name", "repeated"),
    (replaced(("    executor: bed-a-gateway\n", "    executor: a\n    executor: b\n")), f"{AT}/executor", "repeated"),
    (replaced(("manifest@1", "manifest@2")), "/schema", "unknown"),
    (HEAD, "/beds", "missing"),
    ("", "", "empty"),
    ("[1]", "", "not a manifest"),
    ('{"devices": []}', "", "--bed"),
    (f"{HEAD}beds: [", "", "line 3"),
    (f"{HEAD}beds:\n\t- name: a", "", "\\t- name: a"),
    (f"{HEAD}beds: &a [*a]", "", "no complete anchor"),
    (f"{TEXT}\n---\n{TEXT}", "", "second document"),
    (f"{HEAD}beds: [{{name: Prüfstand}}]".encode("cp1252"), "", "Save it as UTF-8"),
]


@pytest.mark.parametrize(("content", "pointer", "words"), MISTAKES, ids=[f"{m[1]} {m[2]}" for m in MISTAKES])
def test_a_mistake_is_named_once_with_its_place_and_its_fix(content, pointer, words):
    [problem] = read(content)[1].problems
    assert problem.pointer == pointer
    assert words in f"{problem.message} {problem.fix}"
    assert problem.fix


def test_an_unknown_key_and_an_address_in_two_beds_are_warnings():
    _, report = read(manifest_of(bed("a", LB, reserverd=[]), bed("b", LB)))
    assert not report.problems
    assert [(each.pointer, each.fix) for each in report.warnings] == [
        ("/beds/0/reserverd", "Did you mean 'reserved'?"),
        ("/beds/1/devices/0/ipv4/0", "Change one, or give isolated beds different networks."),
    ]


@pytest.mark.parametrize(
    ("kind", "meant"),
    [("loadbalancers", "load-balancer"), ("Routers", "router"), ("sever", "server"), ("负载均衡器", "load-balancer")],
)
def test_a_type_close_to_a_network_type_is_a_warning_that_names_it(kind, meant):
    _, report = read(manifest_of(bed("a", device("d", kind))))
    assert not report.problems
    assert [(each.pointer, each.fix) for each in report.warnings] == [
        (f"{AT}/devices/0/type", f"Did you mean {meant!r}?")
    ]


def test_a_type_of_the_labs_own_is_no_warning():
    clean(manifest_of(bed("a", *(device(kind, kind) for kind in ("servo", "web-server", "console-server", "dut")))))


PLAIN = f"""{HEAD}beds:
  - name: a
    labels: {{site: north}}
    devices:
      - name: lb0
        type: dut # spare
        product: "X 1"
        installed:
          build: R1
        ipv4: [192.0.2.1/26]
"""
# In each, "~" stands for the space.
PASTED = ["name:~a", "-~name: a", "site:~north", "name:~lb0", "dut~# spare", ': ~"X 1"', "~~build", "ipv4:~[192"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("space", ["\N{NO-BREAK SPACE}", "\N{IDEOGRAPHIC SPACE}"], ids=["no-break", "ideographic"])
@pytest.mark.parametrize("pasted", PASTED)
def test_a_space_that_yaml_takes_for_a_letter_is_named_with_its_line(pasted, space, encoding):
    plain = pasted.replace(" ~", " ").replace("~", " ")
    line = PLAIN[: PLAIN.index(plain)].count("\n") + 1
    _, report = read(PLAIN.replace(plain, pasted.replace("~", space)).encode(encoding))
    assert report.problems[0].message.startswith(f"Line {line} has a space that is not a plain one: U+{ord(space):04X}")


def test_a_no_break_space_inside_text_is_text():
    text = "Salle\N{NO-BREAK SPACE}:\N{NO-BREAK SPACE}B"
    content = PLAIN.replace('"X 1"', text).replace("north", f"'{text}'").replace("spare", text)
    found = clean(content).bed("a")
    assert (found.devices[0].product, found.labels["site"]) == (text, text)


def chain(links, link):
    return HEAD + "beds: []\n_0: &a0 [x]\n" + "".join(f"_{n}: &a{n} {link(f'*a{n - 1}')}\n" for n in range(1, links))


PAST_A_LIMIT = {
    "size": (lambda: b"#" * (32 * 1024 * 1024 + 1), "32 MiB"),
    "alias bomb": (lambda: chain(12, lambda alias: f"[{', '.join([alias] * 9)}]"), "aliases expanded"),
    "depth through aliases": (lambda: chain(40, lambda alias: f"[{alias}]"), "32 deep"),
    "JSON depth": (lambda: "[" * 33 + "]" * 33, "32 deep"),
    "JSON depth past the stack": (lambda: "[" * 1_000_000, "32 deep"),
    "YAML depth": (lambda: "a: " + "[" * 32 + "]" * 32, "32 deep"),
    "JSON beds": (lambda: manifest_of(*[{}] * 20_001), "20,000 beds"),
    "YAML beds": (lambda: f"{HEAD}beds:\n" + "- {}\n" * 5_000_000, "20,000 beds"),
    "problems": (lambda: manifest_of(*[{}] * 10_001), "10,000 problems"),
}


@pytest.mark.parametrize(("make", "words"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_input_past_a_limit_is_refused(make, words):
    with pytest.raises(LimitExceeded, match=words):
        read(make())


def test_input_at_the_limits_is_read():
    nested = json.loads("[" * 31 + "]" * 31)
    assert len(clean(manifest_of(*(bed(f"b{n}") for n in range(20_000)), _deep=nested)).beds) == 20_000


def test_a_serial_line_takes_its_settings():
    settings = {"parity": "odd", "data_bits": 7, "stop_bits": 2, "flow_control": "rtscts", "termination": "none"}
    [instrument] = clean(connected(serial="/dev/ttyUSB7", writes="answered", **settings)).instruments.values()
    assert instrument.resource == Resource(
        serial="/dev/ttyUSB7",
        parity="PARITY_ODD",
        data_bits=7,
        stop_bits=2,
        flow_control="FLOW_CONTROL_RTS_CTS",
        answers_writes=True,
    )
