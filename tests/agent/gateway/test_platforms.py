"""Each platform's shell: real OpenSSH, real FRR, and fakenos for the vendors."""

import re
from datetime import timedelta

import asyncssh
import pytest
from fakenos import FakeNOS

from bedkeeper.contract.platforms import PLATFORMS
from bedkeeper_common.ports import LOOPBACK, Ports
from bedkeeper_gateway import changing
from bedkeeper_gateway.devices.ssh import logged_in
from bedkeeper_gateway.server.refusals import Refusal
from tests.support.openssh import running_sshd
from tests.support.real_bed import running_real_bed

APPLIED, REFUSED, UNANSWERED = changing.APPLIED, changing.REFUSED, changing.UNANSWERED


async def probed(login):
    """The builds and the addresses that the platform's own probes read."""
    usual = PLATFORMS[login["platform"]]
    async with logged_in("d", login) as session:
        build, addresses = [await session.ask(c, timeout=None) for c in (usual.build_command, usual.address_command)]
    assert (build.is_error, addresses.is_error) == (False, False), (build, addresses)
    return set(re.findall(usual.build_pattern, build.output)), set(re.findall(usual.address_pattern, addresses.output))


async def test_the_commands_of_a_linux_change_share_one_shell():
    with running_sshd() as sshd:
        login = {"host": LOOPBACK, "port": sshd.port, "username": "admin", "host_key": sshd.host_key}
        login |= {"private_key": sshd.key.read_text(), "platform": "linux"}
        commands = ["mkdir a; cd a", "set -x; WORD='it is'", "cat # no input", 'echo "$WORD" > f', "false", "touch g"]
        assert await changing.apply({"d": login}, commands) == REFUSED
        assert {each.name: each.read_text() for each in (sshd.home / "a").iterdir()} == {"f": "it is\n"}
        for commands, code in [(["echo '"], REFUSED), (["exit 3"], REFUSED), (["exit", "true"], UNANSWERED)]:
            assert await changing.apply({"d": login}, commands) == code
        assert await changing.apply({"d": login}, ["kill -9 $$"]) == UNANSWERED
        async with logged_in("d", login) as session:
            assert (await session.ask("printf 12", timeout=None)).output == "12"
            long = await session.ask("seq 100000; echo % Invalid input", timeout=None)
            assert (long.is_truncated, long.is_error, long.address) == (True, True, LOOPBACK)


@pytest.mark.whole_lab
async def test_a_change_is_applied_in_frrs_configuration_mode_and_stops_at_a_rejected_line():
    with running_real_bed("rtr0", "client0") as bed:
        router, client = (
            {"host": LOOPBACK, "port": each.port, "username": "admin", "host_key": each.host_key}
            | {"password": each.password, "platform": each.entry()["platform"]}
            for each in bed.devices.values()
        )
        good = ["configure terminal", "hostname edge", "interface eth0", "description uplink", "end"]
        assert await changing.apply({"rtr0": router}, good) == APPLIED
        bad = ["configure terminal", "interface lo", "description first", "ip adress 1", "description second"]
        assert await changing.apply({"rtr0": router}, bad) == REFUSED
        running = bed["rtr0"].run("vtysh -c 'show running-config'")
        assert re.findall(r"description (\w+)", running) == ["uplink", "first"]

        [build], addresses = await probed(router)
        assert (
            f"FRRouting {build} " in bed["rtr0"].run("vtysh -c 'show version'"),
            bed["rtr0"].address in addresses,
        ) == (True, True)
        [build], addresses = await probed(client)
        assert build == bed["client0"].run("uname -r").strip()
        assert {bed["client0"].address, "127.0.0.1/8"} <= addresses

        bed["rtr0"].run("sed -i '/^admin:/s,[^:]*$,/bin/sh,' /etc/passwd")
        assert (
            await changing.apply({"rtr0": router}, ["configure terminal", "interface lo", "description sh"]) == APPLIED
        )
        assert "description sh" in bed["rtr0"].run("vtysh -c 'show running-config'")


JUNOS_INTERFACES = (
    "ge-0/0/0 {\n unit 0 {\n  family inet {\n   address 192.0.2.1/26;\n   inactive: address 192.0.2.9/26;"
)
# What fakenos lacks.
MORE_COMMANDS = {
    "cisco_ios": {
        "reload": {"output": None, "new_prompt": "Proceed with reload? [confirm]"},
        "hang": {"output": None, "new_prompt": "working"},
    },
    "arista_eos": {},
    "juniper_junos": {"show configuration interfaces": {"output": JUNOS_INTERFACES}},
}


@pytest.fixture(scope="module")
def vendors(tmp_path_factory):
    key = asyncssh.generate_private_key("ssh-rsa")
    key.write_private_key(key_file := tmp_path_factory.mktemp("fakenos") / "host-key")
    server = {"address": LOOPBACK, "ssh_key_file": str(key_file)}
    with Ports() as ports:
        hosts = {
            name: {"username": "admin", "password": "pw", "port": ports.any(), "platform": name}
            | {"server": {"plugin": "ParamikoSshServer", "configuration": server}}
            | {"nos": {"plugin": name, "configuration": {"commands": commands}}}
            for name, commands in MORE_COMMANDS.items()
        }
    with FakeNOS(inventory={"hosts": hosts}):
        logins = {}
        for name, host in hosts.items():
            logins[name] = {"host": LOOPBACK, "host_key": key.export_public_key().decode()} | {
                field: host[field] for field in ("username", "password", "port", "platform")
            }
            logins[name]["enable_password"] = None if name == "juniper_junos" else "more"
        yield logins


@pytest.mark.parametrize(
    ("platform", "build", "address"),
    [
        ("cisco_ios", "17.03.01a", "10.1.1.1/30"),
        ("arista_eos", "4.26.0F-21792469.4260F", "10.0.1.4/24"),
        ("juniper_junos", "13.2X51-D35.3", "192.0.2.1/26"),
    ],
)
async def test_a_vendors_probes_read_its_build_and_addresses(vendors, platform, build, address):
    builds, addresses = await probed(vendors[platform])
    assert (builds, address in addresses, "192.0.2.9/26" in addresses) == ({build}, True, False)


async def test_a_vendors_change_keeps_its_mode_and_stops_at_an_error(vendors, capsys):
    arista = {"d": vendors["arista_eos"]}
    assert await changing.apply(arista, ["configure terminal", "no logging console", "end"]) == APPLIED
    assert await changing.apply(arista, ["no logging console", "show clock"]) == REFUSED
    assert await changing.apply({"d": vendors["cisco_ios"]}, ["show nothing", "show clock"]) == REFUSED
    assert await changing.apply({"d": vendors["cisco_ios"]}, ["reload", "show clock"]) == UNANSWERED
    said = capsys.readouterr().out
    assert ("show clock" in said, "it asked 'Proceed with reload? [confirm]'" in said) == (False, True)


async def test_the_question_before_a_reboot_is_confirmed(vendors, capsys):
    wait = timedelta(milliseconds=1)
    assert await changing.apply({"d": vendors["cisco_ios"]}, ["reload"], reboot_wait=wait) == UNANSWERED
    said = capsys.readouterr().out
    assert ("\nProceed with reload? [confirm]" in said, "was not seen to reboot" in said) == (True, True), said


async def test_a_command_that_never_ends_is_given_up(vendors):
    async with logged_in("d", vendors["cisco_ios"]) as session:
        with pytest.raises(Refusal, match="took too long") as raised:
            await session.ask("hang", timeout=timedelta(seconds=0.2))
    assert raised.value.reached_device


class KeyboardInteractiveOnly(asyncssh.SSHServer):
    def kbdint_auth_supported(self):
        return True

    def get_kbdint_challenge(self, username, lang, submethods):
        return "", "", "", [("Password: ", False)]

    def validate_kbdint_response(self, username, responses):
        return responses == ["pw"]


async def ios_with_enable_password(process):
    """Neither fakenos nor a real sshd that is not root's can ask for these two passwords."""
    mode = ">"
    while process.stdout.write(f"r1{mode}") or (line := await process.stdin.readline()):
        if line == "enable\n":
            process.channel.set_echo(False)
            process.stdout.write("Password: ")
            mode = "#" if await process.stdin.readline() == "more\n" else ">"
            process.channel.set_echo(True)
        elif line == "write\n":
            process.stdout.write("[OK]\n" if mode == "#" else "% Invalid input detected\n")


async def test_keyboard_interactive_and_the_password_of_enable(capsys):
    key = asyncssh.generate_private_key("ssh-ed25519")
    options = {"server_host_keys": [key], "process_factory": ios_with_enable_password}
    async with await asyncssh.create_server(KeyboardInteractiveOnly, LOOPBACK, 0, **options) as server:
        login = {"host": LOOPBACK, "port": server.get_port(), "host_key": key.export_public_key().decode()}
        login |= {"username": "admin", "password": "pw", "platform": "cisco_ios"}
        assert await changing.apply({"d": login | {"enable_password": "more"}}, ["write"]) == APPLIED
        assert await changing.apply({"d": login | {"enable_password": "less"}}, ["write"]) == REFUSED
        assert await changing.apply({"d": login | {"password": "no"}}, ["write"]) == REFUSED
    said = capsys.readouterr().out
    assert ("refused the password for enable" in said, "Permission denied" in said) == (True, True)
    assert (said.count("d> write"), "more" in said, "less" in said) == (1, False, False)
