"""Which of the optional parts are installed."""

from importlib.util import find_spec

from bedkeeper_common.launch_error import LaunchError

_AGENT = ("asyncssh", "grpc_health", "jwt", "mcp", "prometheus_client", "pydantic_settings", "uvloop", "yaml")
_SERVER = (*_AGENT, "asyncpg", "jinja2")
_INSTRUMENTS = ("can", "pyvisa", "serial")


def has_instruments() -> bool:
    return all(map(find_spec, _INSTRUMENTS))


def require_agent() -> None:
    if not all(map(find_spec, _AGENT)):
        raise LaunchError("The agent is not installed. Install the [agent] extra: pip install '.[agent]'")


def require_server() -> None:
    if not all(map(find_spec, _SERVER)):
        raise LaunchError("The services are not installed. Install the [server] extra: pip install '.[server]'")


def require_instruments() -> None:
    if not has_instruments():
        raise LaunchError(
            "The drivers are not installed. Install the [instruments] extra: pip install '.[instruments]'"
        )
