"""Takes the colours, titles and other terminal controls out of a device's output, so that patterns see its words."""

import re

# As in ECMA-48: a control sequence, a control string, any other escape sequence, and padding, bells and shifts.
_ESCAPE = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"
    r"|\x1b[\]PX^_][^\x07\x1b\r\n]*(?:\x07|\x1b\\)"
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00\x07\x0e\x0f]"
)


def without_escapes(text: str) -> str:
    return _ESCAPE.sub("", text)
