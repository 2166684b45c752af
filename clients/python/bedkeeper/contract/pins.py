"""What several programs must agree on about pins."""

from bedkeeper.api.leases.v1.lease_pb2 import Pin

# A pin's service while a session is open on its device, and while a broker may still send to its instrument.
AGENT, BROKER = "agent", "broker"


def owner_of(pin: Pin) -> str:
    """Such as "the agent rack-1" or "the dispatch service"."""
    return f"the {pin.service} {pin.lab_host or 'service'}"
