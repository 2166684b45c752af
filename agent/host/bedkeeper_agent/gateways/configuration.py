"""A bed's gateway configuration: the manifest's part, and the part that only the lab host's admin can set."""

from pathlib import Path
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from pydantic import ValidationError

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedBed
from bedkeeper.errors import InvalidArgument
from bedkeeper_gateway.config import Change, Config, problems_in, read_toml


def host_settings_file(agent_state: Path) -> Path:
    return agent_state / "agent.toml"


def read_host_settings(agent_state: Path) -> dict[str, object]:
    """The file's tables, unchecked."""
    file = host_settings_file(agent_state)
    settings = read_toml(file) if file.exists() else {}
    if others := settings.keys() - {"isolation", "packages"}:
        raise InvalidArgument(
            f"{file} on the lab host may hold only [isolation] and [packages], and has {min(others)}."
        )
    return settings


def config_of(bed: AssignedBed, settings: dict[str, object], agent_state: Path) -> Config:
    """Its devices have no logins, which the agent reads afresh at each use."""
    file = host_settings_file(agent_state)
    runner = _set_fields(bed.runner)
    if "time_limit" in runner and "longest_time_limit" not in runner and bed.runner.time_limit.ToTimedelta().days:
        runner["longest_time_limit"] = runner["time_limit"]
    tree = {
        "bed": bed.name,
        # A job is shown nothing of this folder but its own task's.
        "state": agent_state,
        **settings,
        "runner": runner,
        "devices": [{"name": each.facts.name, "type": each.facts.type} for each in bed.devices],
    }
    try:
        config = Config.model_validate(tree, context={"path": file})
        changes = {name: Change.model_validate(_set_fields(change)) for name, change in bed.changes.items()}
    except ValidationError as error:
        raise InvalidArgument(
            f"The manifest's {bed.name}, or {file} on the lab host, has problems. {problems_in(error)}."
        ) from error
    return config.model_copy(update={"changes": changes})


def _set_fields(message: Message) -> dict[str, Any]:
    """What is absent keeps the gateway's default."""

    def plain(value: Any) -> Any:
        if isinstance(value, Duration):
            return value.ToTimedelta()
        return value if isinstance(value, str) else dict(value) if hasattr(value, "items") else list(value)

    return {field.name: plain(value) for field, value in message.ListFields()}
