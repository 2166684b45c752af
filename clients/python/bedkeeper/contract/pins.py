"""What several programs must agree on about pins."""

from bedkeeper.api.leases.v1.lease_pb2 import Pin

# A pin's service while a session is open on its device, and while a broker may still send to its instrument.
AGENT, BROKER = "agent", "broker"
# And while a job may be running on it.
DISPATCH = "dispatch"
_PURPOSES = {
    AGENT: "until it has ended the sessions and power commands",
    BROKER: "until it has finished with the instrument",
    DISPATCH: "while a job may be running",
}


def purpose_of(pin: Pin) -> str:
    return _PURPOSES.get(pin.service, f"under the pin id {pin.pin_id}")


def owner_of(pin: Pin) -> str:
    """Such as "the agent rack-1" or "the dispatch service"."""
    return f"the {pin.service} {pin.lab_host or 'service'}"
