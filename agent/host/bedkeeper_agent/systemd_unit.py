"""The systemd unit that keeps an agent running."""

import os
import re
from collections.abc import Sequence

from bedkeeper_common.launch_error import LaunchError

# The exit code of an agent that the hub has ended.
ENDED = os.EX_CONFIG

_UNIT = """\
[Unit]
Description=Bedkeeper agent
Wants=network-online.target
After=network-online.target time-sync.target

[Service]
ExecStart={command}
User={user}
Restart=always
RestartSec=2
# The hub has removed or replaced this agent.
RestartPreventExitStatus={ended}
# A stop or a restart signals the agent alone, so a running job goes on.
KillMode=process
# A job that runs out of memory must not take the agent with it.
OOMPolicy=continue
# For its instruments' locks. /run/lock is root's alone on Fedora.
RuntimeDirectory=bedkeeper-agent
RuntimeDirectoryPreserve=yes
Environment=BEDKEEPER_BROKER_LOCKS=/run/bedkeeper-agent

[Install]
WantedBy=multi-user.target
"""


def unit_text(command: Sequence[str], user: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]*", user):
        raise LaunchError(f"{user!r} is not a user's name.")
    program, *arguments = command
    # systemd expands variables in the arguments, and not in the program's path.
    words = [program, *(argument.replace("$", "$$") for argument in arguments)]
    return _UNIT.format(command=" ".join(map(_quoted, words)), user=user, ended=ENDED)


def _quoted(word: str) -> str:
    """As systemd.syntax(7) and systemd.service(5) ask."""
    if not word.isprintable():
        raise LaunchError(f"{word!r} holds a character that a unit file cannot. Choose another path.")
    if re.fullmatch(r"[\w./:@+-]+", word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
