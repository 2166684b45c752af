"""The spellings of a device's type. The lab and a job's tests must agree on them."""

from bedkeeper.contract.keys import fold

NETWORK_TYPES = ("load-balancer", "router", "client", "server", "console")
LOAD_BALANCER = NETWORK_TYPES[0]


def squeezed(word: str) -> str:
    """The same for "load-balancer", "Load Balancer", "load_balancer" and "LoadBalancer"."""
    return "".join(fold(word).replace("-", " ").replace("_", " ").split())


SPELLINGS = {squeezed(name): name for name in NETWORK_TYPES} | dict(
    zip(("负载均衡", "路由器", "客户端", "服务器", "控制台"), NETWORK_TYPES)
)


def standard_type(typed: str) -> str:
    """A network type in its standard spelling, and any other as typed."""
    return SPELLINGS.get(squeezed(typed), typed.strip())
