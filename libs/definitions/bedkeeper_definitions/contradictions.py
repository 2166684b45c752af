"""Checks that the parts of a definition, each valid alone, fit together."""

from collections.abc import Iterator

from bedkeeper_definitions.model import LEASE_VALUE, Call, Definition

_JOURNALED = {"request_id", "not_after", "digest", "sequence", "scope"}
_OF_AN_IMAGE = {"image_digest", "image_name"}


def contradictions_in(definition: Definition) -> Iterator[tuple[str, str]]:
    """The fields that conflict with each other, as pairs of a JSON pointer and a message."""
    if not (definition.credential or definition.agent):
        yield "/credential", "Field required."
    leased = {LEASE_VALUE + name for name in definition.lease.values}
    changing = {"change", "parameters"} if definition.change and definition.change.documents is None else {"bundle"}
    # What each call must bind, and what else it may.
    calls: dict[str, tuple[Call | None, set[str], set[str]]] = {
        "/lease/acquire": (definition.lease.acquire, set(), set()),
        "/lease/keep": (definition.lease.keep, set(), leased),
        "/lease/release": (definition.lease.release, set(), leased),
        "/prepare": (definition.prepare, set(), leased),
        "/submit": (
            definition.submit,
            {"bundle", "request_id"},
            leased | _JOURNALED | {"context", "arguments", "time_limit_s", "uploaded"},
        ),
        "/upload": (definition.upload, {"digest", "offset", "part"}, leased),
        "/upload_image": (definition.upload_image, {"digest", "offset", "part"}, leased),
        "/change": (definition.change, changing | {"request_id"}, leased | _JOURNALED | _OF_AN_IMAGE),
        "/request": (definition.request, {"request_id"}, leased),
        "/status": (definition.status, {"task_id"}, leased),
        "/results": (definition.results, {"task_id"}, leased),
        "/cancel": (definition.cancel, {"task_id"}, leased),
        "/probe": (definition.probe, {"command"}, leased | {"device_index", "device"}),
        "/topology": (definition.topology, set(), leased),
    }
    submitting = {call.tool for call in (definition.submit, definition.change) if call}
    for pointer, (call, needed, allowed) in calls.items():
        if call is None:
            continue
        if missing := needed - set(call.bind.values()):
            yield f"{pointer}/bind", f"It must bind {', '.join(sorted(missing))}."
        if unknown := call.sources - needed - allowed:
            yield f"{pointer}/bind", f"It cannot bind {min(unknown)}, only: {', '.join(sorted(needed | allowed))}."
        if call.tool in definition.refused_tools:
            yield f"{pointer}/tool", "This tool is among refused_tools."
        if call.tool in submitting and pointer not in ("/submit", "/change"):
            yield f"{pointer}/tool", "This call is repeated freely, so it cannot be the tool that submits."
    if definition.upload and not {"uploaded", "digest"} <= definition.submit.sources:
        yield "/submit/bind", "With an upload call, it must bind uploaded and digest."
    if definition.upload_image and definition.change and "image_digest" not in definition.change.sources:
        yield "/change/bind", "With an upload_image call, it must bind image_digest."
    yield from _seat_contradictions(definition)


def _seat_contradictions(definition: Definition) -> Iterator[tuple[str, str]]:
    for position, seat in enumerate(definition.seats):
        if unknown := set(seat.probes or ()) - definition.probes.keys():
            yield f"/seats/{position}/probes", f"There is no probe {min(unknown)}."
        if any(seat.index == other.index or seat.device == other.device for other in definition.seats[:position]):
            yield f"/seats/{position}", "An earlier seat has the same index or device."
