"""Parses JUnit XML as the common runners spell it, one case at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

PASS, SKIP, ERROR, FAIL = "PASS", "SKIP", "ERROR", "FAIL"
_FROM_BEST_TO_WORST = (PASS, SKIP, None, ERROR, FAIL)
_SUITES = ("testsuites", "testsuite")
_FAULTS = {"failure": FAIL, "error": ERROR}
_ELEMENTS = _FAULTS | {"skipped": SKIP, "ignored": SKIP}
# In a case's `status` or `result`, where gtest, CTest, Bazel and others say what they have no element for.
_STATUS_WORDS = {
    **dict.fromkeys(("run", "completed", "pass", "passed", "ok", "success", "successful", "succeeded"), PASS),
    **dict.fromkeys(("notrun", "notexecuted", "untested", "skip", "skipped", "xfail"), SKIP),
    **dict.fromkeys(("disabled", "ignored", "suppressed", "filtered", "excluded", "pending", "todo"), SKIP),
    **dict.fromkeys(("fail", "failed", "failure"), FAIL),
    "error": ERROR,
}
# Robot Framework reports a case that it was stopped in, or never began, as a failure with one of these messages.
_ROBOT_STOPPED = (
    "Execution terminated by signal",
    "Test execution stopped due to a fatal error.",
    "Failure occurred and exit-on-failure mode is in use.",
    "Error occurred and exit-on-error mode is in use.",
)
_DEEPEST = 100
_LONGEST_TIME_S = 365 * 24 * 3600


def worst(*results: str | None) -> str | None:
    return max(results, key=_FROM_BEST_TO_WORST.index)


@dataclass(frozen=True)
class Entry:
    """A <testcase>, or a suite without the cases and suites in it."""

    element: Element
    # The names of the suites that it is in, from the outermost.
    suites: tuple[str, ...]

    @property
    def is_suite(self) -> bool:
        return self.element.tag in _SUITES

    @property
    def has_fault(self) -> bool:
        return any(each.tag in _FAULTS for each in self.element)

    @property
    def is_case(self) -> bool:
        """A suite that has a failure of its own counts as one."""
        return not self.is_suite or self.has_fault

    @property
    def name(self) -> str:
        return "::".join(filter(None, [self.element.get("classname"), self.element.get("name")]))

    @property
    def messages(self) -> list[Element]:
        return [each for each in self.element if each.tag in _ELEMENTS]

    @property
    def properties(self) -> list[tuple[str, str]]:
        found = self.element.iterfind("properties/property")
        return [(each.get("name", ""), each.get("value", each.text or "")) for each in found]

    def values_of(self, name: str) -> list[str]:
        return [value for each, value in self.properties if each == name]

    def output(self, tag: str) -> str:
        return "".join(each.text or "" for each in self.element.iterfind(tag))

    @property
    def time_s(self) -> float | None:
        text = self.element.get("time", "")
        with suppress(ValueError):
            # Older releases of Maven's Surefire write 1,234.5.
            seconds = float(text.replace(",", "") if "." in text else text)
            return seconds if math.isfinite(seconds) and 0 <= seconds < _LONGEST_TIME_S else None
        return None

    @property
    def result(self) -> str | None:
        """By its elements, or else by its words. A word that is not known is no result."""
        case, messages = self.element, self.messages
        # Node's runner lets a "todo" test fail, as pytest does an xfail.
        if any(each.tag == "skipped" and each.get("type") == "todo" for each in messages):
            return SKIP
        if any(each.get("message", "").startswith(_ROBOT_STOPPED) for each in messages):
            return None
        # pytest leaves the test that it was interrupted in without a name.
        if not (case.get("name") or self.has_fault):
            return None
        words = [re.sub(r"[\s_-]", "", case.get(name, "")).lower() for name in ("status", "result")]
        said = [] if messages else [_STATUS_WORDS.get(word) for word in words if word]
        return worst(
            *(_ELEMENTS[each.tag] for each in messages), *said, SKIP if case.get("ignored") == "true" else PASS
        )


def entries_in(report: Path) -> Iterator[Entry]:
    """Raises SyntaxError, ValueError or LookupError on reaching what is not JUnit XML."""
    parents: list[Element] = []
    with report.open("rb") as file:
        # This parser loads no external entity, by which a job could have the runner read a file for it.
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            # With or without a namespace.
            element.tag = element.tag.rpartition("}")[2]
            if event == "start":
                if not parents and element.tag not in _SUITES:
                    raise ValueError(f"it begins with <{element.tag}>")
                if len(parents) == _DEEPEST:
                    raise ValueError(f"its elements are nested more than {_DEEPEST} deep")
                parents.append(element)
                continue
            parents.pop()
            if element.tag == "testcase" or element.tag in _SUITES:
                yield Entry(element, tuple(each.get("name", "") for each in parents if each.tag == "testsuite"))
                if parents:
                    parents[-1].remove(element)
