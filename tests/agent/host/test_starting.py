"""What an agent works out before it calls the hub: its code, its addresses and its unit."""

import subprocess
import sys

import pytest

from bedkeeper.api.identity.v1.agent_service_pb2 import JoinCode
from bedkeeper.contract.agents import format_join_code, parse_join_code
from bedkeeper.errors import InvalidArgument
from bedkeeper_agent.addresses import AddressOptions, reserve_addresses
from bedkeeper_agent.main import run_agent
from bedkeeper_agent.state import StateFolder, write_record
from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import Ports
from tests.support.tools import lacking, output_of, tool


def test_a_code_survives_line_breaks_and_any_cut_or_typo_is_noticed():
    code = JoinCode(name="rack-1", secret=bytes(range(32)), orchestrator_address="hub.example:7400")
    text = format_join_code(code)
    assert parse_join_code(f" {text[:30]}\n{text[30:]}\n") == code
    for damaged in (*(text[:end] for end in range(len(text))), text[:40] + "é" + text[41:], text[:40] + text[41:]):
        with pytest.raises(InvalidArgument, match="not a whole join code"):
            parse_join_code(damaged)


def test_a_mistyped_folder_is_not_created_and_a_damaged_one_is_named(tmp_path):
    with pytest.raises(LaunchError, match="No agent has joined"):
        run_agent(tmp_path / "typo", None, AddressOptions(port=0))
    assert not (tmp_path / "typo").exists()
    with (state := StateFolder(tmp_path)).owned():
        state.membership.write_text("{")
    with pytest.raises(LaunchError, match=r"membership\.json is damaged"):
        run_agent(tmp_path, None, AddressOptions(port=0))


def test_options_are_remembered_and_an_empty_one_goes_back_to_its_default(tmp_path):
    def start(**options):
        with (state := StateFolder(tmp_path)).owned(), Ports() as ports:
            write_record(
                state.addresses, found := reserve_addresses(ports, state, AddressOptions(**options), "[::1]:1")
            )
        return found.listen, found.advertise, found.ports

    *hosts, ports = start(port=0, listen="127.0.0.2")
    assert (hosts, len(set(ports))) == (["127.0.0.2", "127.0.0.2"], 3)
    assert start(advertise="rack.example") == start() == ("127.0.0.2", "rack.example", ports)
    # On 127.0.0.1, another test may have one of these ports.
    assert start(advertise="", listen="127.0.0.3") == ("127.0.0.3", "127.0.0.3", ports)
    for advertise in ("0.0.0.0", "rack.example:7420"):
        with pytest.raises(InvalidArgument):
            start(advertise=advertise)


IN_A_NETWORK = """
import pathlib, subprocess, sys
from bedkeeper_agent.addresses import AddressOptions, reserve_addresses
from bedkeeper_agent.state import StateFolder, write_record
from bedkeeper_common.ports import Ports

for step in ("link add lab up type bridge", "address add 198.51.100.7/24 dev lab", "link delete lab"):
    subprocess.run([sys.argv[2], *step.split()], check=True)
    with (state := StateFolder(pathlib.Path(sys.argv[1]))).owned(), Ports() as ports:
        try:
            found = reserve_addresses(ports, state, AddressOptions(), "198.51.100.1:7401")
        except Exception as error:
            print(str(error)[:25])
        else:
            write_record(state.addresses, found)
            print(found.listen, found.advertise, *found.ports)
"""


def test_by_default_it_advertises_its_address_toward_the_hub_or_else_the_last_one(tmp_path):
    alone = (tool("unshare"), "--map-root-user", "--net")
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        lacking("A network namespace")
    printed = output_of(*alone, sys.executable, "-c", IN_A_NETWORK, tmp_path, tool("ip")).splitlines()
    assert printed == ["This machine has no route", *2 * ["0.0.0.0 198.51.100.7 7420 7421 7422"]]
