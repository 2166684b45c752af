"""What a probe's output shows, as pure functions."""

import pytest

from bedkeeper.api.inventory.v1.bed_pb2 import Device, Observation
from bedkeeper.contract.builds import judged_devices
from bedkeeper_common.probe_values import Unreadable
from bedkeeper_definitions.files import read_definition, template
from bedkeeper_dispatch.rules import probes
from bedkeeper_dispatch.rules.replies import Reply

DEFINITION = read_definition(template("bedkeeper"))


def values_in(output, name, device):
    reply = Reply({"output": output}, is_ok=True)
    return probes.values_in(reply, DEFINITION.probes[name], DEFINITION, device)


@pytest.mark.parametrize("name", ["build", "addresses"])
@pytest.mark.parametrize("output", ["", 'ip address "port1" 192.0.2.70 255.255.255.0'])
def test_a_probe_whose_pattern_finds_nothing_has_read_nothing(name, output):
    with pytest.raises(Unreadable, match="matches the probe's pattern"):
        values_in(output, name, Device(addresses=["192.0.2.70/24"]))


def test_a_device_that_declares_no_address_needs_no_reading_of_addresses():
    assert values_in("", "addresses", Device()) == []
    with pytest.raises(Unreadable):
        values_in("", "build", Device())


def test_colours_are_no_part_of_a_reading():
    assert values_in("\033[1mBuild\033[0m: \033[32mR1\033[0m\r\n", "build", Device()) == ["R1"]
    assert values_in("\033[35m192.0.2.70\033[0m/24", "addresses", Device()) == ["192.0.2.70/24"]


def test_loopback_link_local_and_management_addresses_are_no_drift_unless_declared():
    def read(output, *declared):
        reply = Reply({"output": output, "management_address": "203.0.113.5"}, is_ok=True)
        return probes.values_in(reply, DEFINITION.probes["addresses"], DEFINITION, Device(addresses=declared))

    usual = "127.0.0.1/8 ::1/128 fe80::1/64 169.254.0.9/16 203.0.113.5/24"
    assert read(f"{usual} 192.0.2.70/24 192.0.2.71/24", "192.0.2.70/24") == ["192.0.2.70/24", "192.0.2.71/24"]
    assert read(usual, "203.0.113.5/24", "fe80::1/64") == ["fe80::1/64", "203.0.113.5/24"]
    assert read(usual) == []
    assert read("127.0.0.1/8", "192.0.2.70/24") == ["127.0.0.1/8"]


def test_a_floating_or_management_address_stops_no_job_whether_it_is_there_or_not():
    device = Device(
        addresses=["192.0.2.1/24", "192.0.2.3/24"], floating=["192.0.2.3", "192.0.2.4"], management="203.0.113.5"
    )

    def mismatch(*values):
        return probes.mismatch(list(values), DEFINITION.probes["addresses"], device, probes.Expectation("", (), ()))

    assert mismatch("192.0.2.1/24") == mismatch("192.0.2.1/24", "192.0.2.4/32", "203.0.113.5/24") == ""
    assert (
        mismatch("192.0.2.3/24", "192.0.2.5/24")
        == "has 192.0.2.5/24, which the manifest does not give it and lacks 192.0.2.1/24"
    )


def test_a_clients_build_counts_only_if_it_is_declared_or_nothing_else_has_one():
    dut, supply = Device(name="dut", type="board", build="1.2"), Device(name="psu", type="supply")
    read = Device(name="client0", type="client", observed_build=Observation(values=["6.1"]))
    declared = Device(name="client0", type="client", build="6.1")
    assert judged_devices([dut, supply, read]) == [dut]
    assert judged_devices([dut, supply, declared]) == [dut, declared]
    assert judged_devices([supply, read]) == [read]
    assert judged_devices([supply, read], probed=["psu"]) == [supply]
