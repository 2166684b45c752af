"""Reads `--where` conditions. Clients send them as typed, so that the hub gives every client the same errors."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NoReturn

from bedkeeper.contract.conditions import HAS, IN, ORDERINGS, Condition, Subject, is_number
from bedkeeper.contract.device_types import standard_type
from bedkeeper.contract.keys import fold
from bedkeeper.contract.versions import version_in
from bedkeeper.errors import InvalidArgument, LimitExceeded

MAX_CONDITIONS = 100
MAX_LENGTH = 1000

_QUOTED = r""""[^"]*"|'[^']*'"""
# Words and the spaces between them, up to a word that is, or looks like, an operator.
_WORDS = r"{word}(?:\s+(?!(?:{stops})(?:[\s(]|$)){word})*"
_FIRST_NAME = _WORDS.format(word=r"""[^\s.,()=<>!"'&|]+""", stops="in|not|notin|and|or")
_LABEL_NAME = _WORDS.format(word=r"""[^\s,()=<>!"'&|]+""", stops="in|not|notin|and|or")
# It may have brackets inside, as 15.2(4)M7 does.
_VALUE_WORD = r"""(?![("'~])(?:[^\s,()=<>!"&|*]|\([^\s,()]*\))+"""
_VALUE = _WORDS.format(word=_VALUE_WORD, stops="and|or")
_QUOTE_IT = "Put a name or a value in quotes if it holds spaces or signs."


def parse_conditions(texts: Iterable[str]) -> list[Condition]:
    """Each text has one condition, or several with commas between them."""
    found = list(islice((each for text in texts for each in _Parser(text).conditions()), MAX_CONDITIONS + 1))
    if len(found) > MAX_CONDITIONS:
        raise LimitExceeded(f"A need has at most {MAX_CONDITIONS} conditions.")
    return found


class _Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise LimitExceeded(f"A condition has at most {MAX_LENGTH:,} characters.")
        self._text = text
        self._at = 0

    def conditions(self) -> Iterator[Condition]:
        for at, letter in enumerate(self._text):
            if unicodedata.category(letter) in ("Cc", "Cs"):
                self._fail("this is a control character.", at)
        yield self._condition()
        while self._take(","):
            yield self._condition()
        if self._skip_spaces() < len(self._text):
            self._fail(f"expected the end, or a comma and another condition. {_QUOTE_IT}")

    def _condition(self) -> Condition:
        start = self._skip_spaces()
        is_negated = bool(self._take("!"))
        subject = self._subject()
        test, operands = HAS, []
        if is_negated:
            pass
        elif sign := self._take(r"not\s*in\b|in\b"):
            test, operands, is_negated = IN, self._list(), sign.lower() != "in"
        elif sign := self._take("==?|!="):
            # Read as one value, "rev!=v3 wifi" would quietly take every bed.
            test, operands, is_negated = IN, [self._value(_VALUE_WORD if sign == "!=" else _VALUE)], sign == "!="
        elif sign := self._take("|".join(ORDERINGS)):
            test, operands = sign, [self._bound(subject)]
        elif self._skip_spaces() < len(self._text) and self._text[self._at] != ",":
            self._fail(f"expected =, !=, <, <=, >, >=, in or not in. {_QUOTE_IT}")
        return Condition(subject, test, tuple(operands), is_negated, self._text[start : self._at].strip())

    def _subject(self) -> Subject:
        name, is_quoted = self._word(_FIRST_NAME, "the name of a label, as in rev=v2")
        if not self._take(r"\."):
            return Subject("", name, is_quoted or name != "build")
        kind = fold(standard_type(name))
        if not kind:
            self._fail("expected a device type before the dot.", self._at - 1)
        name, is_quoted = self._word(_LABEL_NAME, "the name of the device's label, as in board.chip=x2")
        return Subject(kind, name, is_quoted or name not in ("build", "product", "name"))

    def _list(self) -> list[str]:
        if not self._take(r"\("):
            self._fail("expected a list in brackets, as in rev in (v2,v4).")
        values = [self._value(_VALUE)]
        while self._take(","):
            values.append(self._value(_VALUE))
        if not self._take(r"\)"):
            self._fail("expected a comma or a closing bracket.")
        return values

    def _bound(self, subject: Subject) -> str:
        start = self._skip_spaces()
        value = self._value(_VALUE_WORD)
        if subject.is_build and not version_in(value):
            self._fail("expected a version, such as 17.9.", start)
        if not (subject.is_build or is_number(value)):
            self._fail("expected a number, such as 16 or 2.5. Only a build is compared as a version.", start)
        return value

    def _value(self, pattern: str) -> str:
        return self._word(pattern, "a value")[0]

    def _word(self, pattern: str, what: str) -> tuple[str, bool]:
        """Folded, and whether it was in quotes."""
        if quoted := self._take(_QUOTED):
            return fold(quoted[1:-1]), True
        if not (word := self._take(pattern)):
            self._fail(
                "this quote is never closed." if self._text.startswith(("'", '"'), self._at) else f"expected {what}."
            )
        return fold(word), False

    def _take(self, pattern: str) -> str:
        found = re.compile(pattern, re.IGNORECASE).match(self._text, self._skip_spaces())
        if not found:
            return ""
        self._at = found.end()
        return found.group()

    def _skip_spaces(self) -> int:
        self._at = len(self._text) - len(self._text[self._at :].lstrip())
        return self._at

    def _fail(self, problem: str, at: int | None = None) -> NoReturn:
        at = self._at if at is None else at
        place = f"at character {at + 1}, {self._text[at : at + 20]!r}" if at < len(self._text) else "at its end"
        raise InvalidArgument(f"The condition {self._text!r} is malformed {place}: {problem}", position=str(at + 1))
