"""How a command reports an error, and the exit code that goes with it."""

from bedkeeper import errors
from bedkeeper.cli.output import print_json, warn

BUSY = 3
INCOMPLETE = 8
# The first class that fits decides.
_EXIT_CODES = {
    errors.InvalidArgument: 2,
    errors.Busy: BUSY,
    errors.Unavailable: 4,
    errors.LeaseLost: 6,
    errors.Refused: 1,
    errors.Incomplete: INCOMPLETE,
}
_OUTCOME_UNKNOWN = 5


def report(error: errors.BedkeeperError, *, as_json: bool) -> int:
    if as_json:
        problems = [{"pointer": each.pointer, "description": each.description} for each in error.violations]
        fields = {"reason": error.reason, "message": error.message, "metadata": error.metadata}
        print_json({"error": fields | ({"problems": problems} if problems else {})})
    elif error.violations:
        count = len(error.violations)
        warn(f"{error.reason}: Nothing was published. The file has {count:,} problem{'s' * (count > 1)}:")
        for violation in error.violations:
            warn(f"  {violation.pointer or '(the file)'}: {violation.description}")
    else:
        warn(f"{error.reason}: {error.message}")
        if request_id := error.metadata.get("request_id"):
            warn(f"The request id was {request_id}")
        if trace_id := error.metadata.get("trace_id"):
            warn(f"The trace id was {trace_id}")
    return next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), _OUTCOME_UNKNOWN)
