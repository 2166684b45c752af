"""What each format becomes. labgrid wrote places.yaml, and LibreOffice wrote lab.xlsx. Each password has "Hunter2"."""

import csv
import io
import json
import sys
import zipfile
from datetime import datetime
from pathlib import Path

import openpyxl
import pytest

from bedkeeper import errors
from bedkeeper.contract import import_formats as formats
from bedkeeper.importing.files import read_files
from bedkeeper.resources.documents import Documents

SAMPLES = Path(__file__).with_name("samples")
TABLE = (SAMPLES / "lab.csv").read_text()
RACKS = {"bed": "Rack"}


def read(*paths, **options):
    collected = read_files([SAMPLES / each for each in paths], **options)
    content = collected.content()
    assert "hunter2" not in repr([content, collected.left_out, collected.warnings]).lower()
    tree = json.loads(content)
    return {bed["name"]: bed for bed in tree["beds"]} | {"": tree["shared"]}, collected


@pytest.fixture
def saved(tmp_path):
    def save(content, name="lab.csv"):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def refusal(*paths, **options):
    with pytest.raises(errors.InvalidDocument) as caught:
        read(*paths, **options)
    found = "\n".join(f"{each.pointer}: {each.description}" for each in caught.value.violations)
    assert "hunter2" not in (found + caught.value.message).lower()
    return found


def workbook(*rows):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in (("bed", "name", "type", "build"), *rows):
        book.active.append(row)
    book.save(content)
    return content.getvalue()


def test_a_table_s_other_columns_are_labels_and_the_bed_s_where_rows_agree():
    beds, collected = read("lab.csv")
    assert beds["bed-a"]["devices"][0] == {
        "name": "lb0",
        "type": "Load Balancer",
        "product": "Edge 900",
        "installed": {"build": "10.10"},
        "management": "lb0.lab.example",
        "ipv4": ["192.0.2.10/26", "192.0.2.74/26"],
        "ipv6": ["2001:db8:a::10/64"],
        "labels": {"site": "Zürich", "memory_gb": "16", "tags": ["wifi", "poe"]},
    }
    assert beds["bed-a"]["labels"] == {"site": "Zürich", "tags": ["wifi", "poe"], "memory_gb": None, "web_ui": None}
    assert beds["bed-b"]["labels"]["web_ui"] == "https://r1.lab.example"
    assert [what.split(",")[0] for what in collected.left_out] == [
        *("the column root_password", "the column notes", "the label web_ui")
    ]


def delimited(delimiter):
    csv.writer(written := io.StringIO(), delimiter=delimiter).writerows(csv.reader(TABLE.splitlines()))
    return written.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "Lab inventory, 2024\n\n" + TABLE.replace("\nbed-b", "\n\n,,,\nbed-b") + "\n\n",
        "sep=;\n" + delimited(";"),
        delimited("\t").encode("utf-16"),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("bed,name,type,ipv4", " BED , Name,Type,IPv4"),
        TABLE.replace("bed-a,client0", ",client0"),
        TABLE.replace("10/26, 192", "10 255.255.255.192\n192").replace("Edge 900", "Edge\N{NO-BREAK SPACE}900 "),
        TABLE.replace("bed-b", TABLE.splitlines()[0] + "\nbed-b"),
        TABLE.replace("\n", ",,\n").replace("/31,,", "/31,n/a,"),
        (SAMPLES / "lab.xlsx").read_bytes(),
    ],
    ids=["title", "semicolons", "utf-16", "windows", "case", "merged", "spaces", "header twice", "empty", "xlsx"],
)
def test_a_table_as_people_save_it_gives_the_clean_result(saved, content):
    assert read(saved(content))[0] == read("lab.csv")[0]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("192.0.2.20/26", "192.0.2.20", "row 3: An address under ipv4 has no prefix length"),
        ("192.0.2.20/26", "Hunter2", "row 3: ipv4 is not a list of addresses"),
        ("203.0.113.20", "ops:Hunter2@host", "row 3: management is not one address"),
        ("client0,client", "client0,", "row 3: The type is missing"),
        ("client0", "LB0", "row 3: Its bed has a device of this name already"),
        ("Zürich,8,,", "Zürich,8,", "row 3: It has 13 cells, and the header has 14"),
        ('"wifi, poe"', "wifi, poe", "row 2: It has 15 cells"),
        ("r1,router", 'r1,"router', "row 4: It cannot be read"),
        ("10.10", "10-Oct", "row 2: The spreadsheet has turned the build into a number or a date"),
        ("Oslo", "#REF!", "row 4: The column site holds a spreadsheet's error"),
        ("bed-b,", ",", "row 4: The bed is missing"),
        ("Site", "NAME", "Two columns are called name"),
        ("name,type", "host,kind", "--map name=Hostname"),
        ("bed,name", "rack,name", "--map bed=Rack"),
    ],
)
def test_a_row_that_cannot_be_read_refuses_the_import(saved, old, new, problem):
    assert problem in refusal(saved(TABLE.replace(old, new)))


def test_a_table_with_other_names_is_mapped(saved):
    path = saved(TABLE.replace("bed,name,type", "Bench,Host Name,Kind"))
    beds, _ = read(path, columns={"bed": "bench", "Name": "Host Name", "type": "Kind"})
    assert [(each["name"], each["type"]) for each in beds["bed-b"]["devices"]] == [("r1", "router")]
    with pytest.raises(errors.InvalidArgument, match="no field 'colour'"):
        read("lab.csv", columns={"colour": "Site"})
    with pytest.raises(errors.InvalidArgument, match="No table has the column 'Release'"):
        read("lab.csv", columns={"build": "Release"})
    assert "holds passwords" in refusal("lab.csv", columns={"product": "Root password"})
    assert "line 2: It is not UTF-8" in refusal(saved(TABLE.encode("cp1252")))


def test_a_password_in_a_header_or_a_sentence_is_left_out(saved):
    beds, collected = read(saved("name,type,BMC (admin/Hunter2a),pw,Hint\nd,dut,yes,Hunter2b,Try Hunter2b.\n"), bed="b")
    assert beds["b"]["devices"] == [{"name": "d", "type": "dut"}]
    assert "the column no_3, which may hold passwords" in collected.left_out


def test_a_workbook_says_what_it_has_lost(saved):
    rows = [("a", "d1", "dut", 10.10), ("a", "d2", "dut", datetime(2024, 10, 10)), ("a", "d3", "dut", "=1+1")]  # noqa: DTZ001
    found = refusal(saved(workbook(*rows, (None, "d4", "dut")), "lab.xlsx"))
    for problem in (
        "2: The spreadsheet has turned",
        "3: The spreadsheet",
        "4: A formula has no",
        "5: The bed is missing",
    ):
        assert f"sheet Sheet, row {problem}" in found
    assert "damaged" in refusal(saved(workbook()[:-100], "lab.xlsx"))
    with zipfile.ZipFile(ods := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
    assert "OpenDocument" in refusal(saved(ods.getvalue(), "lab.ods"))


def test_netbox_s_exports_become_racks_with_ports():
    beds, collected = read("netbox_addresses.csv", "netbox_devices.csv", columns=RACKS)
    edge, server = (bed := beds["R101"])["devices"]
    assert (edge["type"], edge["product"], edge["management"]) == ("Router", "C8300", "203.0.113.31/24")
    assert edge["interfaces"] == {"GigabitEthernet0/0/1": {"ipv4": ["192.0.2.129/29"]}}
    assert (server["labels"]["rack"], edge["labels"]["tags"]) == ("R101", ["lab", "wan"])
    assert (bed["network"], bed["floating"]) == ("red", ["192.0.2.131"])
    assert bed["reserved"] == ["192.0.2.132", "192.0.2.133"]
    rows = {place.rpartition("/")[2] for places in collected.left_out.values() for place in places if "row" in place}
    assert rows == {"netbox_devices.csv, row 4", "netbox_devices.csv, row 5", "netbox_addresses.csv, row 8"}


def test_netbox_s_names_that_could_mean_two_things_are_not_guessed(saved):
    devices, addresses = ((SAMPLES / f"netbox_{name}.csv").read_text() for name in ("devices", "addresses"))
    assert "row 3: Another site" in refusal(
        saved(devices.replace("srv1,Active,,North", "srv1,Active,,South")), columns=RACKS
    )
    assert "together with the device export" in refusal("netbox_addresses.csv")
    beds, _ = read("netbox_devices.csv", saved(addresses.replace("130/29,red", "130/29,blue")), columns=RACKS)
    assert "network" not in beds["R101"]


def test_a_testbed_is_one_bed_and_its_markup_is_not_filled_in(saved):
    beds, collected = read("testbed.yaml")
    first, second = beds["core-pair"]["devices"]
    assert (first["console"], first["management"]) == ("telnet://203.0.113.5:2001", "203.0.113.41")
    assert first["interfaces"]["Loopback0"] == {"ipv4": ["198.51.100.99/32"]}
    assert second == {
        "name": "r2",
        "type": "router",
        "installed": {"build": "17.10"},
        "labels": {"os": "iosxe"},
        "management": "r2.lab.example",
        "ssh": {"host": "r2.lab.example"},
        "interfaces": {"Ethernet1/1": {"ipv4": ["198.51.100.9/31"], "link": "r1-r2"}},
    }
    assert collected.left_out.keys() >= {"credentials", "passwords", "tacacs", "custom", "connections.cli.password"}
    tagged = "devices:\n  d: {type: dut, os: !!python/object/apply:os.getcwd [], password:Hunter2: x}\n"
    assert read(saved(tagged, "t.yaml"), bed="b")[0]["b"]["devices"] == [{"name": "d", "type": "dut"}]
    for broken in ("password: *Hunter2", 'password: "Hunter2', "password: %Hunter2", "a: 1\n    a: Hunter2"):
        assert "t.yaml, line " in refusal(saved(f"devices:\n  d:\n    {broken}\n", "t.yaml"))


def test_labgrid_s_places_are_beds_and_a_group_that_two_match_is_shared(saved):
    beds, collected = read("places.yaml", "rack1.yaml")
    assert beds["imx8-1"]["labels"] == {"board": "imx8", "rev": "1.10", "aliases": ["imx"]}
    [imx], [rpi], [scope] = beds["imx8-1"]["devices"], beds["rpi-1"]["devices"], beds[""]
    assert imx["management"] == "192.0.2.201"
    assert imx["power"] == {"pdudaemon": "http://pdu.lab.example:16421", "pdu": "pdu-1", "outlet": "3"}
    assert rpi["console"] == {"port": "rfc2217://ts.lab.example:7002", "baud": "9600"}
    assert beds["imx8-1"]["uses"] == beds["rpi-1"]["uses"] == [scope["name"]]
    assert beds["bare"]["devices"] == [{"name": "bare", "type": "board"}]
    assert collected.left_out.keys() >= {"comment", "USBSerialPort", "a group that no place matches"}
    assert list(read("rack1.yaml")[0]) == ["imx8", "rpi", "scope", "spare", ""]
    assert "place rpi-1: A wildcard matches no known group" in refusal("places.yaml")
    template = "# for n in range(3)\ng{{ n }}:\n  NetworkService: {address: '{{ env.HOME }}'}\n# endfor\n"
    assert "line 2: It is a Jinja template" in refusal(saved(template, "exporter.yaml"))


def test_groups_of_one_name_on_two_exporters_are_two_devices(saved):
    place = "{0}:\n  matches: [{{exporter: {0}, group: dut, cls: '*'}}]\n"
    paths = [saved(place.format("a") + place.format("b"), "places.yaml")]
    paths += [saved(f"dut:\n  NetworkService: {{address: {each}.lab.example}}\n", f"{each}.yaml") for each in "ab"]
    beds, _ = read(*paths)
    assert [beds[each]["devices"][0]["management"] for each in "ab"] == ["a.lab.example", "b.lab.example"]


def test_input_past_a_limit_is_refused_before_any_row_is_read(saved, monkeypatch):
    monkeypatch.delattr("bedkeeper.importing.tables.DeviceTable.read")
    with zipfile.ZipFile(bomb := io.BytesIO(workbook()), "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", bytes(129 * 1024 * 1024))
    with (
        zipfile.ZipFile(io.BytesIO(workbook(*[("long",)] * 40))) as small,
        zipfile.ZipFile(repeated := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for part in small.namelist():
            archive.writestr(part, small.read(part).replace(b">long<", b">%s<" % (b"x" * 1024 * 1024)))
    wildcards = ", ".join(f"{{exporter: e, group: 'g{n}{'*' * (n % 2)}', cls: c}}" for n in range(2002))
    aliases = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for content, name, limit in (
        (bomb.getvalue(), "lab.xlsx", "128 MiB"),
        (bytes(32 * 1024 * 1024 + 1), "lab.csv", "32 MiB"),
        ("bed,name,type\n" + "a,b,c\n" * 100_000, "lab.csv", "100,000 rows"),
        ("bed,name,type" + ",x" * 1000, "lab.csv", "1,000 columns"),
        (repeated.getvalue(), "lab.xlsx", "32 MiB of text"),
        (f"p:\n  matches: [{wildcards}]", "places.yaml", "Spell the groups out"),
        (aliases, "t.yaml", "1,000,000 values"),
        ("a: " + "[" * 40 + "]" * 40, "t.yaml", "32 deep"),
    ):
        with pytest.raises(errors.LimitExceeded, match=limit):
            read(saved(content, name))


def test_a_base_install_reads_csv_and_names_the_extra_for_the_rest(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    monkeypatch.delitem(sys.modules, "bedkeeper.importing.workbooks", raising=False)
    assert "bed-a" in read("lab.csv")[0]
    with pytest.raises(errors.InvalidArgument, match=r"pip install '\.\[import\]'"):
        read("lab.xlsx")


def test_each_format_is_told_from_a_manifest_and_an_export():
    assert {path.name: formats.format_for_import(path.read_bytes()) for path in SAMPLES.iterdir()} == {
        "lab.csv": formats.TABLE,
        "lab.xlsx": formats.WORKBOOK,
        "netbox_addresses.csv": formats.NETBOX_ADDRESSES,
        "netbox_devices.csv": formats.NETBOX_DEVICES,
        "places.yaml": formats.LABGRID_PLACES,
        "rack1.yaml": formats.LABGRID_EXPORTER,
        "testbed.yaml": formats.PYATS,
    }
    assert formats.format_for_import(b"testbed:\ndevices:\n" + b"#" * 80 + b"\n  r1: {}") == formats.PYATS
    for ours in ("schema: test-bed-manifest@1\ntestbed: old\n", "devices:\n- name: d\n  connections: x\n", "", "a: b"):
        assert formats.format_for_import(ours.encode()) == ""


def test_such_a_file_is_not_sent_as_a_manifest():
    with pytest.raises(errors.InvalidDocument, match=r"pyATS testbed.*bedkeeper import"):
        Documents(connection=None, leases=None).put("beds", (SAMPLES / "testbed.yaml").read_bytes())
