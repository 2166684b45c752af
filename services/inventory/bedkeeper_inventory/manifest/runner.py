"""Reads how a bed's agent runs jobs. Nothing that is read here may loosen a job's isolation."""

import posixpath
import re

from bedkeeper.api.inventory.v1.assignment_pb2 import RunnerSettings
from bedkeeper_inventory.manifest import values
from bedkeeper_inventory.manifest.changes import LONGEST_TIME_LIMIT
from bedkeeper_inventory.manifest.nodes import Node
from bedkeeper_inventory.manifest.report import quoted

_TIMES = ("time_limit", "longest_time_limit", "time_to_stop")
# A lone gateway has these.
_NOT_FOR_A_MANIFEST = {
    "user": "A manifest cannot choose the user that jobs run as.",
    "isolation": "A manifest cannot change how jobs are isolated.",
    "share_logins": "An agent gives a job logins that end with its lease, and never a device's password.",
    "share_keys": "An agent gives a job logins that end with its lease, and never a device's key.",
}
# A job is shown each file that its command names, and these are shown to it anyway.
_SYSTEM_FOLDERS = ("/usr/", "/bin/", "/sbin/")
# The C library reads these when bubblewrap starts, outside the isolation. A job is shown the folders of PATH.
_RESERVED_VARIABLE = re.compile(
    r"(?:LD|GLIBC|MALLOC|BEDKEEPER)_.*|(?:GCONV_|LOC|NLS|NIS_|)PATH|HOME|TMPDIR|TZDIR|GETCONF_DIR|HOSTALIASES"
)


def read_runner(node: Node) -> RunnerSettings:
    fields = node.fields(("command", "file", *_TIMES, "env"), set_aside=_NOT_FOR_A_MANIFEST)
    for name, entry in fields.set_aside(node.report).fields(_NOT_FOR_A_MANIFEST).items():
        entry.error(_NOT_FOR_A_MANIFEST[name], "Remove it.")
    limit, longest, to_stop = (values.read_duration(fields[name], LONGEST_TIME_LIMIT) for name in _TIMES)
    if limit and longest and limit.ToTimedelta() > longest.ToTimedelta():
        fields["time_limit"].error("This is longer than longest_time_limit.", "Shorten it, or raise that.")
    if not re.fullmatch(r"(\w[\w.-]{0,127})?", file := fields["file"].text()):
        fields["file"].error(f"{quoted(file)} is not a plain file name.", "Write it like cases.xlsx, with no folder.")
    return RunnerSettings(
        command=_read_command(fields["command"]),
        file=file,
        time_limit=limit,
        longest_time_limit=longest,
        time_to_stop=to_stop,
        env=_read_env(fields["env"]),
    )


def _read_command(node: Node) -> list[str]:
    if isinstance(node.value, str) and len(node.value.split()) > 1:
        node.error(
            "A command is a list of words, and no shell splits it.", "Write it like [robot, --xunit, '{report}']."
        )
        return []
    words = []
    for item in node.items():
        words.append(word := item.required("word"))
        if word.startswith("/") and not (word.startswith(_SYSTEM_FOLDERS) and word == posixpath.normpath(word)):
            item.error(
                f"A manifest cannot show a job the lab host's {quoted(word)}.",
                "Name a program on the agent's PATH or under /usr, or a file of the job's own folder.",
            )
    return words


def _read_env(node: Node) -> dict[str, str]:
    env = {}
    for entry in node.entries():
        name, value = entry.key, entry.literal()
        if not (name.isidentifier() and name.isascii()):
            entry.error(f"{quoted(name)} is not a variable's name.", "Use letters, digits and _.")
        elif _RESERVED_VARIABLE.fullmatch(name):
            entry.error(f"A manifest cannot set {name}, which a job's isolation depends on.", "Remove it.")
        elif name == "PYTHONPATH" and any(folder.startswith("/") for folder in value.split(":")):
            entry.error("A manifest cannot show a job the lab host's folders.", "Name folders of the job's own.")
        else:
            env[name] = value
    return env
