"""What the lease service should do, with no hints, no lines, and the whole queue looked at each time."""

from collections import Counter
from dataclasses import dataclass

GRACE = 40


@dataclass(eq=False)
class Request:
    """Waiting, holding, suspended or over. Times are minutes."""

    name: str
    keys: frozenset
    minutes: int
    maintains: bool
    beats: bool
    priority: int
    deadline: float = float("inf")
    ticket: float = float("inf")
    state: str = "waiting"
    expires: int | None = None
    yield_by: int | None = None

    @property
    def rank(self):
        return not self.maintains, self.state != "suspended", self.state == "waiting" and -self.priority, self.ticket


class Model:
    def __init__(self):
        self.now = 0
        self.requests = []
        self.tokens = Counter()
        self.pins = {}
        self.freezes = []
        # Heartbeat leases that were taken from a process which may still be running.
        self.stopping = set()
        self._tickets = 0

    def in_state(self, *states):
        return [each for each in self.requests if each.state in states]

    @property
    def queue(self):
        return sorted(self.in_state("waiting", "suspended"), key=lambda each: each.rank)

    @property
    def holders(self):
        return {key: each for each in self.in_state("holding") for key in each.keys}

    @property
    def asked_to_yield(self):
        return [each for each in self.in_state("holding") if each.yield_by is not None]

    @property
    def frozen(self):
        return set().union(*self.freezes)

    @property
    def pinned(self):
        return set().union(*self.pins.values(), *(each.keys for each in self.stopping))

    def ask(self, request, *, waits):
        """Gives "granted", "queued" or "refused"."""
        under_maintenance = any(each.maintains and each.keys & request.keys for each in self.in_state("holding"))
        waiting_helps = not request.maintains if request.keys & self.frozen else not under_maintenance
        if not self._is_free_for(request) and not (waits and waiting_helps):
            return "refused"
        self.requests.append(request)
        self._take_ticket(request)
        self.serve()
        return "granted" if request.state == "holding" else "queued"

    def end(self, request, *, forced=False, expired=False, elsewhere=False):
        """`elsewhere` is a release that does not come from the lease's own process."""
        if forced and request.state == "holding":
            self.tokens.update(request.keys)
        if not (forced or elsewhere):
            self.stopping.discard(request)
        elif request.beats and request.state == "holding":
            self.stopping.add(request)
        if expired and request.maintains and request.state != "waiting":
            self.freezes.append(request.keys)
        request.state = "over"

    def give_way(self, request, *, elsewhere=False):
        if elsewhere and request.beats:
            self.end(request, forced=True)
        elif request.state == "holding" and request.yield_by is not None:
            request.state, request.yield_by, request.deadline = "suspended", None, float("inf")
            self._take_ticket(request)

    def may_touch(self, request):
        return request.state == "holding" and not request.keys & self.frozen

    def pass_time(self, minutes):
        self.now += minutes
        self.stopping = {each for each in self.stopping if each.expires > self.now}
        for each in self.in_state("waiting", "holding", "suspended"):
            if (each.deadline if each.state == "waiting" else each.expires) <= self.now:
                self.end(each, expired=True)
        self.serve()
        for each in self.asked_to_yield:
            if each.beats and each.yield_by <= self.now:
                self.end(each, forced=True)

    def serve(self):
        while ready := next(filter(self._is_free_for, self.queue), None):
            if ready.state == "waiting":
                ready.expires = self.now + ready.minutes
            ready.state = "holding"
            self.tokens.update(ready.keys)
        wanted = set().union(*(self._earmarks(each) for each in self.queue if each.maintains))
        for each in self.in_state("holding"):
            if each.maintains or not each.keys & wanted:
                each.yield_by = None
            elif each.yield_by is None:
                each.yield_by = self.now + GRACE

    def _take_ticket(self, request):
        self._tickets += 1
        request.ticket = self._tickets

    def _earmarks(self, request):
        return request.keys if request.state == "suspended" or not request.keys & self.frozen else set()

    def _is_free_for(self, request):
        ahead = (self._earmarks(each) for each in self.queue if each.rank < request.rank)
        return not request.keys & set(self.holders).union(self.pinned, self.frozen, *ahead)
