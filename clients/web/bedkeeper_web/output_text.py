"""What programs have written, made fit for a page."""

import re

LONGEST_SHOWN = 256 * 1024
_COLOURS_AND_MOVES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_UNITS = ("kB", "MB", "GB")


def readable(text: str) -> str:
    """A long text loses its middle, since a log says how it began and how it ended."""
    if (extra := len(text) - LONGEST_SHOWN) > 0:
        half = LONGEST_SHOWN // 2
        text = f"{text[:half]}\n\n[{extra:,} characters are left out here. The download has them.]\n\n{text[-half:]}"
    return _COLOURS_AND_MOVES.sub("", text)


def size_words(size: int) -> str:
    if size < 1000:
        return f"{size} byte{'s' * (size != 1)}"
    power = min((len(str(size)) - 1) // 3, len(_UNITS))
    return f"{size / 1000**power:.1f} {_UNITS[power - 1]}"
