"""What a test is told of its bed, under `exec` and in a job."""

from collections.abc import Mapping, Sequence
from typing import Any

from bedkeeper.api.inventory.v1.bed_pb2 import Booking
from bedkeeper.contract.json_form import json_form

SCHEMA = "bedkeeper-context@1"


def context_of(
    granted: Booking,
    *,
    lease_id: str,
    run_id: str,
    parameters: Mapping[str, str],
    build_names: Mapping[str, Sequence[str]],
) -> dict[str, Any]:
    ids = {"schema": SCHEMA, "lease_id": lease_id, "run_id": run_id}
    names = {"build_names": dict(build_names)} if build_names else {}
    beds = {"beds": [each.bed for each in (granted, *granted.other_beds)]}
    return ids | beds | dict(json_form(granted)) | names | {"parameters": dict(parameters)}
