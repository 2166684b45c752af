"""The names under which the hub knows the gateways that an agent runs."""

from urllib.parse import quote

from bedkeeper.contract.keys import fold


def agent_executor(agent: str) -> str:
    """The document that holds the certificates of an agent's gateways, which are all one program."""
    return f"agent.{agent}"


def gateway_path(bed: str) -> str:
    # A URL's readers would resolve a name that is only dots.
    return f"/beds/{quote(fold(bed), safe='').replace('.', '%2E')}/mcp"
