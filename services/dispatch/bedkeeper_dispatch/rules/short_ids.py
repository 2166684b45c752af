"""A job may be named by the start of its id, as the board shows it."""

import re
from uuid import UUID

from bedkeeper.contract.ids import as_id
from bedkeeper.errors import InvalidArgument

# With fewer, a slip of the finger could name another job.
_FEWEST_DIGITS, _ALL_DIGITS = 6, 32


def ids_meant_by(text: str) -> tuple[UUID, UUID]:
    """The lowest and the highest."""
    digits = (as_id(text) or text).strip().lower().replace("-", "")
    if not re.fullmatch(f"[0-9a-f]{{{_FEWEST_DIGITS},{_ALL_DIGITS}}}", digits):
        raise InvalidArgument(
            f"{text[:80]!r} is not a job id. Give the whole UUID, or at least its first {_FEWEST_DIGITS} digits."
        )
    return UUID(digits.ljust(_ALL_DIGITS, "0")), UUID(digits.ljust(_ALL_DIGITS, "f"))
