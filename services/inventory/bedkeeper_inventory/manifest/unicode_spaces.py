"""Finds the spaces that come with text pasted from a page. They look plain, and YAML takes them for letters."""

import re
import unicodedata

import yaml

from bedkeeper_inventory.manifest.report import Report

_UNICODE_SPACE = r"([^\S\x00-\x7f\x85\u2028\u2029])"
# Each is a place where a plain space would have given the text another structure.
_IN_ANY_TEXT = re.compile(rf"""{_UNICODE_SPACE}#|^{_UNICODE_SPACE}\s*["'\[{{]""")
_FOR_A_KEY_OR_ITEM = re.compile(rf":{_UNICODE_SPACE}|^-{_UNICODE_SPACE}")
_AS_INDENTATION = re.compile(rf"^{_UNICODE_SPACE}")
_IN_A_LINE = re.compile(
    rf"""^[ -]*{_UNICODE_SPACE}|^[^#]*?:{_UNICODE_SPACE}|^[^#]*?[:,\[{{] +{_UNICODE_SPACE}\s*["'\[{{]"""
)


def check_scalar(event: yaml.ScalarEvent, report: Report, *, follows_its_key: bool, is_block_key: bool) -> None:
    if event.value.isascii() or event.style:
        return
    found = (
        _IN_ANY_TEXT.search(event.value)
        or (not follows_its_key and _FOR_A_KEY_OR_ITEM.search(event.value))
        or (is_block_key and _AS_INDENTATION.search(event.value))
    )
    if found:
        assert event.start_mark
        _report(found, event.start_mark.line + 1, report)


def check_lines(lines: list[str], report: Report) -> bool:
    """For a file that YAML gave up on, often some lines after the cause. Says whether any was found."""
    suspects = [(found, number) for number, line in enumerate(lines, 1) if (found := _IN_A_LINE.search(line))]
    for found, number in suspects:
        _report(found, number, report)
    return bool(suspects)


def _report(found: re.Match[str], line: int, report: Report) -> None:
    space = found[found.lastindex or 0]
    report.error(
        "",
        f"Line {line} has a space that is not a plain one: U+{ord(space):04X}, {unicodedata.name(space).lower()}.",
        "Replace it with a plain space.",
    )
