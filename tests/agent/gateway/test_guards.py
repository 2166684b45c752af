"""Keys, archives, probes, devices and the configuration."""

import io
import tarfile
import urllib.error
import zipfile

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from bedkeeper import errors
from bedkeeper_gateway import VERSION
from bedkeeper_gateway.config import read_config
from bedkeeper_gateway.server import auth
from bedkeeper_gateway.server.refusals import Refusal
from bedkeeper_gateway.tasks import bundles
from bedkeeper_simulation import devices
from tests.support.gateway import WAITING, in_seconds, request_for, zipped
from tests.support.lab import run


def status_of(caller):
    try:
        caller.rpc("tools/list")
    except urllib.error.HTTPError as error:
        with error:
            return error.code
    return 200


def tarred(**fields):
    member = tarfile.TarInfo("a")
    for name, value in fields.items():
        setattr(member, name, value)
    return member.tobuf() + bytes(1024)


def zipped_link():
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    return zipped({link: "/etc/passwd"})


def test_keys_and_actors_are_checked_and_a_new_key_counts_at_once(gateway):
    assert [status_of(gateway.caller(actor)) for actor in (None, "a/b@c", "a:b", "", "-a")] == [200, 200, 400, 400, 400]
    assert status_of(gateway.caller(key="wrong")) == 401
    new = gateway.command("new-key").stdout.strip()
    assert [status_of(gateway.caller(key=key)) for key in (gateway.key, new)] == [401, 200]
    assert new not in (gateway.folder / "keys.toml").read_text()
    (gateway.folder / "keys.toml").write_text("run = 1")
    assert status_of(gateway.caller(key=new)) == 503


def test_only_the_admin_key_sees_and_calls_the_admin_tool_and_a_confirmation_works_once(gateway, caller):
    admin = gateway.caller(key=auth.new_key(gateway.folder / "keys.toml", auth.ADMIN))
    run_tools, admin_tools = ({tool["name"] for tool in each.rpc("tools/list")["tools"]} for each in (caller, admin))
    assert admin_tools - run_tools == {"init_device"}
    assert caller.leased("init_device", step="prepare") == caller("no_such_tool")

    assert "run:alice/job holds" in admin("lease_acquire")["error"]
    assert "token" not in admin("lease_status")
    caller.leased("lease_release")
    plan = admin.take_lease().leased("init_device", step="prepare")
    assert plan["plan"] == [{"device": "lb0", "commands": ["clear sessions"]}]
    answers = [admin.leased("init_device", step="confirm", confirmation=plan["confirmation"]) for _ in range(2)]
    admin.leased("lease_release")
    assert (answers[0]["devices"][0]["ok"], answers[1]["stage"]) == (True, "precheck")
    assert devices.commands_heard(gateway.bed.device("lb0")).count("clear sessions") == 1


@pytest.mark.parametrize(
    ("payload", "words"),
    [
        (zipped({"../a": ""}), "leads out"),
        (zipped({"a\\..\\..\\b": ""}), "leads out"),
        (zipped({"/etc/a": ""}), "leads out"),
        (zipped({"a": "", "./a": ""}), "twice"),
        (zipped_link(), "link"),
        (tarred(name="../a"), "leads out"),
        (tarred(type=tarfile.SYMTYPE, linkname="/etc"), "link"),
        (tarred(type=tarfile.LNKTYPE, linkname="b"), "link"),
        (tarred(type=tarfile.CHRTYPE), "special"),
        (tarred(size=513 * 2**20), "512 MiB"),
        (tarred(type=tarfile.XHDTYPE, size=2**30), "header"),
        (zipped({str(n): "" for n in range(10_001)}), "10,000 files"),
        (zipped({"a": "x" * 9000})[:-9], "read whole"),
        (b"plain text", "not a zip or tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsafe_archive_is_refused(caller, starts, payload, words):
    answer = caller.submit(payload)
    assert (answer["stage"], words in answer["error"], starts()) == ("precheck", True, 0)


def test_a_payload_over_the_limit_and_forbidden_text_across_chunks_or_inside_a_workbook_are_refused(tmp_path):
    forbidden = read_config_from(tmp_path, run("bedkeeperd", "gateway", "sample-config").stdout.encode()).forbidden
    with pytest.raises(Refusal, match="32 MiB"):
        bundles.precheck(io.BytesIO(bytes(32 * 2**20 + 1)), [], is_archive=False)
    for is_archive in (True, False):
        with pytest.raises(Refusal, match="forbids"):
            bundles.precheck(
                io.BytesIO(zipped({"a": "x" * (2**20 - 4) + 'ssh("reboot")'})), forbidden, is_archive=is_archive
            )
    bundles.precheck(
        io.BytesIO(zipped({"a": "def test_survives_reboot():  # after a reboot it"})), forbidden, is_archive=True
    )


@pytest.mark.parametrize(
    "command",
    ["install x", "showx", "show version; install x", "show version\ninstall x", "show | save", "show $(x)",
     "", "show reboot", "show " + "x" * 200],
)  # fmt: skip
def test_an_unsafe_probe_is_refused_and_reaches_no_device(gateway, caller, command):
    before, answer = devices.commands_heard(gateway.bed.device("lb0")), caller.leased("probe_show", command=command)
    assert (answer["stage"], answer["reached_device"]) == ("precheck", False)
    assert devices.commands_heard(gateway.bed.device("lb0")) == before


def test_probes_read_the_device_and_mask_its_password(gateway, caller):
    assert "Build: Edge_10_6_2" in caller.leased("probe_show", command="show version", device_index=0)["output"]
    assert caller.leased("probe_show", command="show running-config")["output"] == "user admin password ***\n"
    assert caller.leased("probe_show", command="show nothing")["syntax_error"]
    assert [caller.leased("env_prepare", device_build=each)["ready"] for each in ("Edge_10_6_2", "Edge_10")] == [
        True,
        False,
    ]
    assert caller("probe_show", command="show version")["stage"] == "lease"

    devices.edit(gateway.bed.device("lb0"), addresses=["192.0.2.11/26"])
    declared, read = (caller.leased("bed_topology", refresh=each)["topology"]["devices"][0] for each in (False, True))
    assert (declared["ipv4"], read["ipv4"]) == (["192.0.2.10/26", "192.0.2.74/26"], ["192.0.2.11/26"])
    devices.edit(gateway.bed.device("lb0"), addresses=["192.0.2.11/26"] * 20_000)
    assert caller.leased("probe_show", command="show ip address")["truncated"]

    caller.submit(WAITING)
    assert caller.leased("probe_show", command="show version")["stage"] == "bed_busy"


def test_a_changed_host_key_stops_the_login_before_any_password(gateway):
    device, config = gateway.bed.device("lb0"), gateway.bed.config
    assert gateway.command("check").returncode == 0
    pinned, heard = devices.Device.read(device).public_key, devices.commands_heard(device)
    devices.edit(device, host_key=devices.new_host_key())  # The server keeps its own until it is restarted.
    config.write_text(config.read_text().replace(pinned, f"host {devices.Device.read(device).public_key}"))
    checked = gateway.command("check")
    assert (checked.returncode, "does not have the pinned host key" in checked.stdout) == (1, True)

    gateway.kill()
    gateway.start()
    caller = gateway.caller("alice/job").take_lease()
    answer = caller.leased("probe_show", command="show version")
    caller.leased("lease_release")
    config.write_text(config.read_text().replace(devices.Device.read(device).public_key, pinned))
    gateway.kill()
    assert (answer["ok"], answer["reached_device"], devices.commands_heard(device)) == (False, False, heard)


@pytest.mark.parametrize(("install", "rc"), [("works", 0), ("fails", 1), ("hangs up", 2)])
def test_a_change_runs_once_and_its_exit_code_says_what_is_known(gateway, caller, install, rc):
    device, build = gateway.bed.device("lb0"), f"R{rc}"
    devices.edit(device, install="waits")
    request = {
        "request_id": build,
        "not_after": in_seconds(60),
        "change": "install-build",
        "parameters": {"build": build},
    }
    receipt = caller.leased("change_apply", **request)
    assert "never interrupted" in caller("case_cancel", task_id=receipt["task_id"])["error"]
    devices.edit(device, install=install)
    assert (caller.results(receipt)["rc"], caller.leased("change_apply", **request)) == (rc, receipt)
    assert devices.commands_heard(device).count(f"install {build}") == 1


@pytest.mark.parametrize(
    ("change", "parameters"),
    [
        ("other", {}),
        ("install-build", {}),
        ("install-build", {"build": "x; y"}),
        ("install-build", {"build": "reboot"}),
    ],
)
def test_only_a_configured_change_with_fitting_parameters_is_applied(caller, starts, change, parameters):
    assert (caller.leased("change_apply", change=change, parameters=parameters)["stage"], starts()) == ("precheck", 0)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_sdks_client_works(gateway, mode):
    headers = {"Authorization": f"Bearer {gateway.key}", auth.ACTOR_HEADER: "alice/job"}
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False) as http,
        Client(streamable_http_client(gateway.url, http_client=http), mode=mode) as client,
    ):
        assert client.server_info.version == VERSION
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["case_request"].annotations.read_only_hint
        refused = await client.call_tool("case_submit", request_for())
        assert (refused.is_error, refused.structured_content["stage"]) == (True, "lease")


def test_a_second_gateway_on_one_state_is_refused(gateway):
    assert "Another gateway is using" in gateway.command("serve").stderr


def read_config_from(folder, content):
    (folder / "gateway.toml").write_bytes(content)
    return read_config(folder / "gateway.toml")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('bed = "a"'.encode("utf-16"), "Save it as UTF-8"),
        (b"bed = a", "not valid TOML"),
        (b'bed = "a"\nlisten = "0.0.0.0:1"', "needs tls_cert"),
        (b'bed = "a"\n[runner]\ntime_limit = 60', "runner.time_limit: The duration '60' has no unit"),
        (b'bed = "a"\nforbidden = ["("]', "forbidden.0"),
        (b'bed = "a"\n[changes.x]\ndevices = ["lb0"]\ncommands = ["a $b"]', "not under parameters"),
        (b'bed = "a"\n[[devices]]\nname = "a"\ntype = "b"\nssh = {pasword = "hunter2", host_key = "x"}', "ssh.pasword"),
    ],
)
def test_a_bad_configuration_names_its_problem_and_no_secret(tmp_path, content, words):
    with pytest.raises(errors.InvalidArgument) as raised:
        read_config_from(tmp_path, content)
    assert (words in raised.value.message, "hunter2" in raised.value.message) == (True, False)


def test_a_configuration_saved_on_windows_is_read(tmp_path):
    assert read_config_from(tmp_path, b'\xef\xbb\xbfbed = "a"\r\nstate = "s"\r\n').state == tmp_path / "s"
