"""What a user can do. Each form carries a request id, so sending it twice does it once."""

from starlette.responses import RedirectResponse, Response

from bedkeeper import BookingOptions
from bedkeeper.api.errors.v1.errors_pb2 import Reason
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.typed_values import whole_number
from bedkeeper.errors import InvalidArgument, error_for
from bedkeeper_web.auth import UserRequest
from bedkeeper_web.pages import need_in
from bedkeeper_web.rendering import link


class Actions:
    def book(self, user_request: UserRequest) -> Response:
        need = need_in(user_request)
        options: BookingOptions = {
            "need": need["need"],
            "build": need["build"],
            "labels": need["labels"],
            "where": need["where"],
            "note": user_request["note"],
            "addresses": whole_number(user_request["addresses"], "the addresses")
            if user_request["addresses"].strip("0")
            else None,
            "maintenance": bool(user_request["maintenance"]),
        }
        duration, request_id = user_request["duration"] or None, _request_id(user_request)
        if user_request["wait"] or options["maintenance"]:
            options["wait"] = user_request["wait"] or None
            wait = user_request.lab.waits.book(user_request["bed"], duration=duration, request_id=request_id, **options)
            if wait.message:  # The form was sent again after its wait had ended.
                raise error_for(Reason.Name(wait.reason), wait.message)
            return _to_bed(user_request["bed"], "booked" if wait.lease_id else "queued")
        return _to_bed(
            user_request.lab.book(user_request["bed"] or None, duration=duration, request_id=request_id, **options).bed,
            "booked",
        )

    def withdraw(self, user_request: UserRequest) -> Response:
        wait = user_request.lab.waits.cancel(user_request["wait_id"])
        return (
            _to_bed(user_request["bed"], "booked" if wait.lease_id else "withdrawn")
            if user_request["bed"]
            else RedirectResponse("/", 303)
        )

    def extend(self, user_request: UserRequest) -> Response:
        user_request.lab.extend(
            user_request["lease"], user_request["duration"] or None, request_id=_request_id(user_request)
        )
        return _to_bed(user_request["bed"], "extended")

    def transfer(self, user_request: UserRequest) -> Response:
        user_request.lab.leases.transfer(
            user_request["lease"], user_request["to"], request_id=_request_id(user_request)
        )
        return _to_bed(user_request["bed"], "transferred")

    def release(self, user_request: UserRequest) -> Response:
        return _after_release(
            user_request, user_request.lab.release(user_request["lease"], request_id=_request_id(user_request))
        )

    def force_release(self, user_request: UserRequest) -> Response:
        return _after_release(
            user_request, user_request.lab.leases.force_release(user_request["lease"], user_request["reason"])
        )

    def freeze(self, user_request: UserRequest) -> Response:
        user_request.lab.freeze(user_request["bed"], user_request["reason"], request_id=_request_id(user_request))
        return _to_bed(user_request["bed"], "frozen")

    def thaw(self, user_request: UserRequest) -> Response:
        lifted = user_request.lab.thaw(
            user_request["bed"], user_request["reason"], request_id=_request_id(user_request)
        )
        if any(state.freezes or state.pins for state in user_request.lab.device_states(user_request["bed"])):
            return _to_bed(user_request["bed"], "still marked")
        return _to_bed(user_request["bed"], "thawed" if lifted.thawed_keys else "not frozen")

    def dispose(self, user_request: UserRequest) -> Response:
        job = user_request.lab.jobs.dispose(
            user_request["job"],
            user_request["reason"],
            force=bool(user_request["force"]),
            request_id=_request_id(user_request),
        )
        return RedirectResponse(link("/job", id=job.job_id, done="disposed"), 303)


def _after_release(user_request: UserRequest, lease: Lease) -> Response:
    return _to_bed(user_request["bed"], "still in use" if user_request.lab.leases.marks_left_by(lease) else "released")


def _request_id(user_request: UserRequest) -> str:
    if not user_request["request_id"]:
        raise InvalidArgument("The form has no request id. Load its page again.")
    return user_request["request_id"]


def _to_bed(bed: str, done: str) -> Response:
    return RedirectResponse(link("/bed", name=bed, done=done), 303)
