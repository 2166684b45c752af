"""Which of the optional parts are installed."""

from importlib.util import find_spec

from bedkeeper_common.launch_error import LaunchError

_AGENT = (
    "asyncssh",
    "can",
    "grpc_health",
    "jwt",
    "mcp",
    "prometheus_client",
    "pydantic_settings",
    "pyvisa",
    "serial",
    "uvloop",
    "yaml",
)
_SERVER = (*_AGENT, "asyncpg", "jinja2")


def require_agent() -> None:
    if not all(map(find_spec, _AGENT)):
        raise LaunchError("The agent is not installed. Install the [agent] extra: pip install '.[agent]'")


def require_server() -> None:
    if not all(map(find_spec, _SERVER)):
        raise LaunchError("The services are not installed. Install the [server] extra: pip install '.[server]'")
