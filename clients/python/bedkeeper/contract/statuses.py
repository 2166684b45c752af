"""Errors on the wire: a gRPC status with google.rpc.ErrorInfo, in both directions."""

from __future__ import annotations

import re
from typing import cast

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from bedkeeper import errors
from bedkeeper.contract.limits import MAX_MESSAGE_BYTES

DOMAIN = "bedkeeper"
# The header of a retry whose earlier try may still be on its way. If it is refused, so is that one.
AFTER_LOST_ANSWER = "bedkeeper-after-lost-answer"
# The header that names the person for whom the caller acts.
ACT_FOR = "bedkeeper-act-for"

# gRPC clients drop trailers over 8 KiB and report RESOURCE_EXHAUSTED in place of the error. The message travels
# twice, once percent-encoded, which can triple it.
_MESSAGE_BYTES = 900
_VALUE_BYTES = 200
_STATUS_BYTES = 3500
# The `limit` of a request that a proxy found too large.
PROXY_LIMIT = "proxy"
# gRPC gives an HTTP status only in its text.
_TOO_LARGE_FOR_PROXY = re.compile(r"Received http2 header with status: 413\b")


def to_status(error: errors.BedkeeperError) -> grpc.Status:
    return rpc_status.to_status(status_of(error))


def status_of(error: errors.BedkeeperError) -> status_pb2.Status:
    """Cut to a size that every client accepts."""
    status = status_pb2.Status(code=error.code, message=_cut(error.message, _MESSAGE_BYTES))
    metadata = {name: _cut(value, _VALUE_BYTES) for name, value in error.metadata.items()}
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN, metadata=metadata))
    bad_request = error_details_pb2.BadRequest()
    for violation in error.violations:
        bad_request.field_violations.add(field=violation.pointer, description=violation.description)
        if status.ByteSize() + bad_request.ByteSize() > _STATUS_BYTES:
            del bad_request.field_violations[-1]
            break
    if bad_request.field_violations:
        status.details.add().Pack(bad_request)
    return status


def error_in(status: status_pb2.Status) -> errors.BedkeeperError | None:
    """None if the status is not one of Bedkeeper's."""
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    for detail in status.details:
        detail.Unpack(info)
        detail.Unpack(bad_request)
    if info.domain != DOMAIN:
        return None
    error = errors.error_for(info.reason, status.message)
    error.metadata = dict(info.metadata)
    error.violations = tuple(errors.Violation(v.field, v.description) for v in bad_request.field_violations)
    return error


def from_rpc_error(failure: grpc.RpcError, *, peer: str, changes: bool) -> errors.BedkeeperError:
    """The error that a failed call stands for.

    A failure with no ErrorInfo came from the transport. If the call `changes` something, it may have taken effect.
    """
    status = rpc_status.from_call(cast("grpc.Call", failure))
    if status and (error := error_in(status)):
        return error
    if failure.code() is grpc.StatusCode.UNIMPLEMENTED:
        return errors.InvalidArgument(f"{peer} does not offer this call. Check the address and the server's version.")
    if _TOO_LARGE_FOR_PROXY.search(failure.details() or ""):
        # The proxy did not pass on the whole message, and no server acts on part of one.
        return errors.LimitExceeded(
            f"A proxy in front of {peer} refused the request as too large (HTTP 413). Ask an admin to raise its limit "
            f"to {MAX_MESSAGE_BYTES // 2**20} MiB. In nginx, that is client_max_body_size.",
            limit=PROXY_LIMIT,
        )
    cause = f"{failure.code().name}: {failure.details()}"
    if changes:
        return errors.OutcomeUnknown(
            f"The answer from {peer} was lost ({cause}). Repeat the call with the same request id to learn its outcome."
        )
    return errors.Unavailable(f"No answer from {peer} ({cause}). Check that it is running, then try again.")


def _cut(text: str, size: int) -> str:
    encoded = text.encode()
    return text if len(encoded) <= size else encoded[: size - 3].decode(errors="ignore") + "..."
