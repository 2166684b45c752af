"""Reading and switching a device's power. A controller is asked only when the user asks, and never by a live page."""

from starlette.responses import Response

from bedkeeper.api.agent.v1.power_service_pb2 import PowerState
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.contract.shares import colleagues_of, is_for
from bedkeeper.errors import InvalidArgument
from bedkeeper_web.forms import Action, OutOfDate
from bedkeeper_web.page_parts import read_part
from bedkeeper_web.rendering import link, page
from bedkeeper_web.sections.bed.stakes import interrupting, jobs_under, live_lease
from bedkeeper_web.user_request import UserRequest

_CUTS = {"off": "switches {} off", "cycle": "switches {} off and on again"}


def state(user_request: UserRequest) -> Response:
    shown = {name: user_request[name] for name in ("bed", "device", "lease")}
    lab, problems = user_request.lab, dict[str, str]()
    # As a part, since the usual failure page is live and would ask the controller again and again.
    reading = read_part(
        problems, "power", lambda: lab.power(_device(user_request), "status", lease_id=_lease(user_request).lease_id)
    )
    if reading is None:
        found = {"state": "unknown", "detail": problems["power"], "may_switch": False}
    else:
        found = {"state": word_for(PowerState, reading.state), "detail": reading.detail, "may_switch": True}
    return page("power", user_request, shown | found)


def switch(user_request: UserRequest) -> str:
    lease_id, request_id = user_request["lease"], user_request["request_id"]
    user_request.lab.power(_device(user_request), user_request["switch"], lease_id=lease_id, request_id=request_id)
    return link("/power-state", bed=user_request["bed"], device=user_request["device"], lease=lease_id)


def cut(user_request: UserRequest) -> str:
    """It reads no session's pin. The switching has one too, so a repeat would be asked about and then sent anew."""
    lease, wanted = _lease(user_request), user_request["switch"]
    if wanted == "on":
        return ""
    if wanted not in _CUTS:
        raise InvalidArgument(f"{wanted!r} is not on, off or cycle.")
    work = ["any session on it", *jobs_under(user_request, lease)]
    if others := sorted({lease.holder, *colleagues_of(lease)} - {user_request.me.name}):
        work.append(f"whatever {' and '.join(others)} may be doing there")
    return f"This {_CUTS[wanted].format(_device(user_request))}, with no shutdown.{interrupting(work)}"


def _lease(user_request: UserRequest) -> Lease:
    lease = live_lease(user_request)
    if not is_for(lease, user_request.me.name):
        raise OutOfDate(f"The lease on {labels_in_words(lease)} is neither yours nor shared with you now.")
    return lease


def _device(user_request: UserRequest) -> str:
    return f"{user_request['bed']}/{user_request['device']}"


ACTIONS = (Action("power", "Switch the power", switch, consequence=cut),)
