"""Whether a gateway serves the bed that the hub takes it for."""

from bedkeeper.contract.keys import fold
from bedkeeper_definitions.model import Definition
from bedkeeper_dispatch.rules.replies import Reply, quote


def wrong_bed(acquired: Reply, definition: Definition, bed: str) -> str:
    """Why the gateway must not be used for `bed`. Empty if it names that bed, or none."""
    served = acquired.text(definition.lease.bed)
    if not served or fold(served) == fold(bed):
        return ""
    return (
        f"This gateway serves the bed {quote(served)!r}, not {bed}. An admin corrects its URL or, if the bed has been "
        "renamed, `bed` in the gateway's configuration."
    )
