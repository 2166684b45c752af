"""The demo lab's simulated supply, multimeter and chamber."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bedkeeper_common.ports import LOOPBACK, Ports
from bedkeeper_launcher.hub import Hub
from bedkeeper_simulation.instruments import Scpi, on_socket, on_terminal


@contextmanager
def demo_instruments(hub: Hub) -> Iterator[dict[str, str]]:
    """Gives each one's resource, as YAML."""
    folder = hub.state.demo_instruments
    folder.mkdir(0o700, exist_ok=True)
    with ExitStack() as stack:
        ports = stack.enter_context(Ports())
        supply = Scpi("Simulated supply", {"OUTP": "OFF", "VOLT": "0", "MEAS:CURR": "0.120"})
        multimeter = Scpi("Simulated multimeter", {"MEAS:VOLT:DC": "+4.9980E+00"})
        chamber = Scpi("Simulated chamber", {"MEAS:TEMP": "23.5", "TEMP": "23.5"})
        resources = {
            "supply": stack.enter_context(on_terminal(supply, folder / "psu0")),
            "multimeter": stack.enter_context(on_terminal(multimeter, folder / "dmm")),
            "chamber": stack.enter_context(on_socket(chamber, ports.remembered(folder / "chamber-port", LOOPBACK))),
        }
        yield {name: json.dumps(resource) for name, resource in resources.items()}
