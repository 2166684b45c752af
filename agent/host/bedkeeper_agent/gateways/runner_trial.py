"""Tries how a bed's jobs would start. In a process of its own, since a fork is unsafe among the agent's threads."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedBed
from bedkeeper.errors import InvalidArgument
from bedkeeper_agent.gateways.configuration import config_of, read_host_settings
from bedkeeper_gateway.server.host_checks import runner_checks


async def runner_problems(bed: AssignedBed, agent_state: Path) -> list[str]:
    command = (sys.executable, "-P", "-m", __name__, str(agent_state))
    trial = await asyncio.to_thread(subprocess.run, command, input=bed.SerializeToString(), capture_output=True)
    if trial.returncode:
        return [f"The runner could not be tried: {trial.stderr.decode(errors='replace').strip()[-200:]}"]
    return list(json.loads(trial.stdout))


def _problems(bed: AssignedBed, agent_state: Path) -> list[str]:
    try:
        config = config_of(bed, read_host_settings(agent_state), agent_state)
    except InvalidArgument as error:
        return [error.message]
    return [each["detail"] for each in runner_checks(config) if not each["ok"]]


if __name__ == "__main__":
    print(json.dumps(_problems(AssignedBed.FromString(sys.stdin.buffer.read()), Path(sys.argv[1]))))
