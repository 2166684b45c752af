"""What a visitor can do. Each form carries a request id, so sending it twice does it once."""

from starlette.responses import RedirectResponse, Response

from bedkeeper import BookingOptions
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.typed_values import whole_number
from bedkeeper.errors import InvalidArgument
from bedkeeper_web.pages import need_in
from bedkeeper_web.rendering import link
from bedkeeper_web.visitors import Visit, remember
from bedkeeper_web.waits import Waits


class Actions:
    def __init__(self, waits: Waits) -> None:
        self._waits = waits

    def book(self, visit: Visit) -> Response:
        need = need_in(visit)
        options: BookingOptions = {
            "need": need["need"],
            "build": need["build"],
            "labels": need["labels"],
            "note": visit["note"],
            "addresses": whole_number(visit["addresses"], "the addresses") if visit["addresses"].strip("0") else None,
            "maintenance": bool(visit["maintenance"]),
        }
        duration, request_id = visit["duration"] or None, _request_id(visit)
        if visit["wait"] or options["maintenance"]:
            options["wait"] = visit["wait"] or None
            wait = self._waits.book(visit, visit["bed"], duration, **options)
            return _to_bed(wait.bed, "booked" if wait.is_granted else "queued")
        return _to_bed(
            visit.lab.book(visit["bed"] or None, duration=duration, request_id=request_id, **options).bed, "booked"
        )

    def withdraw(self, visit: Visit) -> Response:
        visit.lab.cancel(visit["wait_id"])
        self._waits.forget(visit.me.name, visit["wait_id"])
        return _to_bed(visit["bed"], "withdrawn")

    def extend(self, visit: Visit) -> Response:
        visit.lab.extend(visit["lease"], visit["duration"] or None, request_id=_request_id(visit))
        return _to_bed(visit["bed"], "extended")

    def transfer(self, visit: Visit) -> Response:
        visit.lab.leases.transfer(visit["lease"], visit["to"], request_id=_request_id(visit))
        return _to_bed(visit["bed"], "transferred")

    def release(self, visit: Visit) -> Response:
        return _after_release(visit, visit.lab.release(visit["lease"], request_id=_request_id(visit)))

    def force_release(self, visit: Visit) -> Response:
        return _after_release(visit, visit.lab.leases.force_release(visit["lease"], visit["reason"]))

    def freeze(self, visit: Visit) -> Response:
        visit.lab.freeze(visit["bed"], visit["reason"], request_id=_request_id(visit))
        return _to_bed(visit["bed"], "frozen")

    def thaw(self, visit: Visit) -> Response:
        lifted = visit.lab.thaw(visit["bed"], visit["reason"], request_id=_request_id(visit))
        if any(state.freezes or state.pins for state in visit.lab.device_states(visit["bed"])):
            return _to_bed(visit["bed"], "still marked")
        return _to_bed(visit["bed"], "thawed" if lifted.thawed_keys else "not frozen")

    def dispose(self, visit: Visit) -> Response:
        job = visit.lab.jobs.dispose(
            visit["job"], visit["reason"], force=bool(visit["force"]), request_id=_request_id(visit)
        )
        return RedirectResponse(link("/job", id=job.job_id, done="disposed"), 303)

    def sign_out(self, visit: Visit) -> Response:
        remember("", visit.request, response := RedirectResponse("/", 303))
        return response


def _after_release(visit: Visit, lease: Lease) -> Response:
    return _to_bed(visit["bed"], "still in use" if visit.lab.leases.marks_left_by(lease) else "released")


def _request_id(visit: Visit) -> str:
    if not visit["request_id"]:
        raise InvalidArgument("The form has no request id. Load its page again.")
    return visit["request_id"]


def _to_bed(bed: str, done: str) -> Response:
    return RedirectResponse(link("/bed", name=bed, done=done), 303)
