"""Collects all that is wrong with a file, so that it can be put right in one go."""

from dataclasses import dataclass, field

from bedkeeper.api.inventory.v1.document_service_pb2 import Problem
from bedkeeper.errors import InvalidDocument, LimitExceeded, Violation

MAX_PROBLEMS = 10_000
MAX_WARNINGS = 1000
_QUOTED = 80


def quoted(text: str) -> str:
    return repr(text if len(text) <= _QUOTED else f"{text[:_QUOTED]}...")


def child_pointer(pointer: str, step: str | int) -> str:
    return f"{pointer}/{str(step).replace('~', '~0').replace('/', '~1')}"


@dataclass
class Report:
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    # What was published stays readable, however many problems a later release finds in it.
    is_of_stored_file: bool = False
    # It was published when `network`, `floating`, `management`, `link` and `vlan` could mean anything.
    predates_networks: bool = False

    def error(self, pointer: str, message: str, fix: str) -> None:
        if len(self.problems) == MAX_PROBLEMS and not self.is_of_stored_file:
            first = self.problems[0]
            raise LimitExceeded(
                f"The file has more than {MAX_PROBLEMS:,} problems. The first is at {first.pointer}: "
                f"{first.message} {first.fix}"
            )
        self.problems.append(_problem(pointer, message, fix))

    @property
    def takes_warnings(self) -> bool:
        return len(self.warnings) <= MAX_WARNINGS

    def warn(self, pointer: str, message: str, fix: str) -> None:
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(_problem(pointer, message, fix))
        elif self.takes_warnings:
            self.warnings.append(
                Problem(message=f"There are more than {MAX_WARNINGS:,} warnings.", fix="Fix these to see the rest.")
            )

    def refusal(self) -> InvalidDocument:
        count, first = len(self.problems), self.problems[0]
        found = "1 problem." if count == 1 else f"{count:,} problems. The first:"
        return InvalidDocument(
            f"Nothing was published: the file has {found} {first.pointer} {first.message} {first.fix}".replace(
                "  ", " "
            ),
            (Violation(problem.pointer, f"{problem.message} {problem.fix}") for problem in self.problems),
            problem_count=str(count),
        )


def _problem(*texts: str) -> Problem:
    # JSON can spell half a surrogate pair, which protobuf cannot carry.
    pointer, message, fix = (text.encode(errors="backslashreplace").decode() for text in texts)
    return Problem(pointer=pointer, message=message, fix=fix)
