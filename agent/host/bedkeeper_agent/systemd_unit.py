"""What an agent needs of its systemd unit."""

import os

# The exit code of an agent that the hub has ended.
ENDED = os.EX_CONFIG

SERVICE_SETTINGS = f"""\
# The hub has removed or replaced this agent.
RestartPreventExitStatus={ENDED}
# A stop or a restart signals the agent alone, so a running job goes on.
KillMode=process
# A job that runs out of memory must not take the agent with it.
OOMPolicy=continue
# For its instruments' locks. /run/lock is root's alone on Fedora.
RuntimeDirectory=bedkeeper-agent
RuntimeDirectoryPreserve=yes
Environment=BEDKEEPER_BROKER_LOCKS=/run/bedkeeper-agent
"""
