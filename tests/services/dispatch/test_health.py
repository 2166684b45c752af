"""The health of a bed whose gateway runs alone."""

import json

from bedkeeper_simulation.devices import Device
from tests.support.jobs import with_arguments


def test_its_health_is_what_its_last_probes_showed_and_a_check_observes_it(rig):
    def check():
        done = rig.lab.alice("bed", "check", "rig", "--json")
        answer = json.loads(done.stdout)
        return done.returncode, answer["progress"], answer["health"]["state"], answer["health"]["in_doubt"]

    password = Device.read(rig.gateway.bed.device("lb1")).password
    rig.device("lb1", password=password[::-1])
    assert check() == (1, "done", "unreachable", True)
    listed = rig.lab.bob("bed", "list").stdout
    assert "unreachable, checked " in listed
    assert "rig: Cannot read the build of lb1." in listed

    # A probe that the gateway turns down says nothing about the device.
    before = rig.admin.bed("rig").status.health
    rig.faults["probe_show"] = with_arguments(device_index=9)
    assert check() == (3, "pending", "unreachable", True)
    assert rig.admin.bed("rig").status.health == before

    rig.reset()
    rig.device("lb1", password=password)
    assert check() == (0, "done", "healthy", False)
    booking = rig.alice.book("rig")
    assert check() == (3, "in_use", "healthy", False)
    rig.alice.release(booking)
