"""What a device says to a command, and whether that means that the command failed."""

import re
from dataclasses import dataclass

from bedkeeper_common.terminal_escapes import without_escapes
from bedkeeper_gateway.server.excerpts import whole_lines

LONGEST_OUTPUT = 256 * 1024
# How the command lines of network devices reject a command. Some of them exit with 0 all the same.
_REJECTION = re.compile(
    r"(?i)^\s*(% ?(invalid|incomplete|ambiguous|unknown|unrecognized|bad|error|access denied|authorization failed)\b"
    r"|(error: )?(syntax error|unknown command)[,.:]|command authorization failed|line has invalid autocommand)"
)
# With no exit status the words are all that there is, so any line that looks like an error is one. A warning is not,
# and nor is a log message such as "%LINK-3-UPDOWN: ...".
_ERROR_LIKE_LINE = re.compile(
    r"(?i)^\s*(%(?! ?(warning|note|info)|[\w-]+-\d-\w+:) ?[a-z]"
    r"|(error|failed|invalid (input|command|syntax)|syntax error|unknown command|command fail(ed)?)\b(?!\s*[:=]?\s*0$))"
)
# The errors of each platform that those two miss.
_PLATFORM_ERRORS = {
    "frr": re.compile(r"^(% ?\d|\w+ is not running|Can't find |Unknown action)"),
    "cisco_ios": re.compile(r"^(% ?\d|Command rejected|Bad mask )"),
    "arista_eos": re.compile(r"^% ?\d"),
    "juniper_junos": re.compile(
        r"(?i)^\s*(missing (mandatory )?argument|invalid (numeric value|value|ip address|interface)"
        r"|no valid completions|value \S+ is not within range|'[^']*' is ambiguous)"
    ),
}


@dataclass(frozen=True)
class Reply:
    output: str
    is_truncated: bool
    # The device rejected the command.
    is_error: bool
    # The device's address that the command was sent to.
    address: str


class ErrorDetector:
    """Reads all of a command's output, also past the part that is kept, for a line that says that it failed."""

    def __init__(self, own_pattern: str | None, platform: str = "") -> None:
        usual = {_REJECTION, _ERROR_LIKE_LINE, _PLATFORM_ERRORS.get(platform, _REJECTION)}
        self._patterns = {re.compile(own_pattern)} if own_pattern else usual
        self._matched: set[re.Pattern[str]] = set()
        self._open_line = b""

    def read(self, chunk: bytes) -> None:
        *lines, rest = re.split(rb"[\r\n]", self._open_line + chunk)
        self._open_line = rest[:LONGEST_OUTPUT]
        texts = [without_escapes(line.decode(errors="replace")) for line in lines if line]
        self._matched |= {pattern for pattern in self._patterns if any(map(pattern.search, texts))}

    def has_failed(self, exit_status: int | None) -> bool:
        self.read(b"\n")
        return bool(self._matched if exit_status is None else exit_status or self._matched - {_ERROR_LIKE_LINE})


class ReplyReader:
    """Keeps the start of one command's output, and judges all of it."""

    def __init__(self, own_pattern: str | None, platform: str) -> None:
        self._errors = ErrorDetector(own_pattern, platform)
        self._output, self._is_truncated = b"", False

    def read(self, chunk: bytes) -> None:
        self._errors.read(chunk)
        self._is_truncated |= len(self._output) + len(chunk) > LONGEST_OUTPUT
        self._output = (self._output + chunk)[:LONGEST_OUTPUT]

    def reply(self, exit_status: int | None, address: str) -> Reply:
        text = (whole_lines(self._output) if self._is_truncated else self._output).decode(errors="replace")
        return Reply(text, self._is_truncated, self._errors.has_failed(exit_status), address)
