"""What a probe's output shows, as pure functions."""

import pytest

from bedkeeper_definitions.files import read_definition, template
from bedkeeper_dispatch.rules import probes
from bedkeeper_dispatch.rules.replies import Reply

DEFINITION = read_definition(template("bedkeeper"))


@pytest.mark.parametrize("name", ["build", "addresses"])
@pytest.mark.parametrize("output", ["", 'ip address "port1" 192.0.2.70 255.255.255.0'])
def test_a_probe_whose_pattern_finds_nothing_has_read_nothing(name, output):
    reply = Reply({"output": output}, is_ok=True)
    with pytest.raises(probes.Unreadable, match="matches the probe's pattern"):
        probes.values_in(reply, DEFINITION.probes[name], DEFINITION, probes.Expectation("", (), ()))
