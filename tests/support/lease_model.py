"""What the lease service should do, with no hints, and the whole queue looked at each time."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from math import inf
from typing import NamedTuple

GRACE, CLEANUP, USUAL_TERM = 40, 7, 120


class Grade(IntEnum):
    FREE, CLEANING, BOOKED, BUSY, RESERVED, UNHEALTHY, MAINTENANCE, FROZEN, IMPOSSIBLE = range(9)


class Obstacle(NamedTuple):
    grade: Grade
    free_at: float = inf


NO_OBSTACLE, EARMARKED = Obstacle(Grade.FREE), Obstacle(Grade.BOOKED, -inf)


class Group(NamedTuple):
    """So many of the options, each a tuple of keys. A pool's options are its addresses."""

    count: int
    options: tuple
    is_pool: bool = False


class Offer(NamedTuple):
    obstacle: Obstacle
    keys: frozenset
    named: frozenset
    lacks_named_keys: bool

    @property
    def distance(self):
        return self.obstacle, self.lacks_named_keys


class Reservation(NamedTuple):
    name: str
    alternatives: tuple
    # Those of them that have its label.
    chosen: tuple
    keys: frozenset
    starts: float
    ends: float
    user: str
    label: str


@dataclass(eq=False)
class Request:
    """Waiting, holding, suspended or over. Times are minutes."""

    name: str
    # Each alternative is a tuple of groups.
    alternatives: tuple
    minutes: int
    maintains: bool
    beats: bool
    priority: int
    user: str
    # What quotas count. Empty for keys that were asked for by name.
    label: str
    is_over_quota: bool = False
    keys: frozenset = frozenset()
    deadline: float = inf
    ticket: float = inf
    state: str = "waiting"
    expires: float | None = None
    yield_by: float | None = None
    # The reservations that were there at its grant.
    ends_for: tuple = ()

    @property
    def span(self):
        return self.minutes * (2 if self.beats else 1)

    @property
    def rank(self):
        return not self.maintains, self.state != "suspended", self.state == "waiting" and -self.priority, self.ticket

    @property
    def takes_unfit_keys(self):
        return self.maintains or self.state == "suspended"

    @property
    def line(self):
        return self.name if self.state == "suspended" else self.alternatives


class Model:
    def __init__(self, units=()):
        # Each is a set of keys that a lab host resets and checks.
        self.units = units
        # By key, what stands for the end of its last lease; and by claim, what that was for each key as it began.
        self.dirty, self.claims = {}, {}
        self.failed = set()
        # Pairs of a key and an address.
        self.set_aside = set()
        self.now = 0
        self.requests = {}
        self.tokens = Counter()
        self.pins = {}
        self.freezes = []
        # Heartbeat leases that were taken from a process which may still be running.
        self.stopping = set()
        self.earmarks = {}
        # Either of two equally good alternatives may be earmarked. By line, these are the ones to prefer.
        self.favourites = {}
        self._tickets = 0
        # The pending ones, by name.
        self.reservations = {}
        # Pairs of a user and a team; and the most labels, by whether it is a team and its name.
        self.members, self.quotas = set(), {}

    def in_state(self, *states):
        return [each for each in self.requests.values() if each.state in states]

    @property
    def queue(self):
        return sorted(self.in_state("waiting", "suspended"), key=lambda each: each.rank)

    @property
    def firsts(self):
        """The first waiter of each line, in the order of service."""
        firsts = {}
        for each in self.queue:
            if not each.is_over_quota:
                firsts.setdefault(each.line, each)
        return firsts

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

    @property
    def unhealthy(self):
        return set().union(*(unit for unit in self.units if unit & self.failed))

    @property
    def claimed(self):
        return set().union(*self.claims.values())

    def _quotas_of(self, user):
        """For each, the most labels and the users who share them."""
        groups = {(False, user): {user}}
        groups |= {(True, t): {m for m, team in self.members if team == t} for u, t in self.members if u == user}
        for (is_team, name), users in groups.items():
            if most := self.quotas.get((is_team, name), self.quotas.get((is_team, "*"))):
                yield most, users

    def _is_within(self, user, label, starts, ends, *, reserved_after=-inf):
        leases = [each for each in self.in_state("holding", "suspended") if each.label and not each.maintains]
        reserved = [each for each in self.reservations.values() if each.starts > reserved_after]
        for most, users in self._quotas_of(user) if label else ():
            for at in (starts, *(each.starts for each in reserved if starts < each.starts < ends)):
                held = {each.label for each in leases if each.user in users and at < each.expires}
                ahead = {each.label for each in reserved if each.user in users and each.starts <= at < each.ends}
                if label not in held and len({label, *held, *ahead}) > most:
                    return False
        return True

    def _may_hold(self, request, until=None):
        until = until or self.now + request.minutes
        return request.maintains or self._is_within(request.user, request.label, self.now, until)

    def _quota_freed(self, user):
        for each in self.queue:
            each.is_over_quota &= not any(each.user in users for _, users in self._quotas_of(user))

    def set_policy(self, members, quotas):
        self.members, self.quotas = members, quotas
        for each in self.queue:
            each.is_over_quota = False

    def transfer(self, request, user):
        if not self._is_within(user, request.label, self.now, request.expires):
            return False
        self._quota_freed(request.user)
        request.user = user
        self.tokens.update(request.keys)
        return True

    def close(self, reservation_name):
        self._quota_freed(self.reservations.pop(reservation_name).user)

    def claim(self, unit, claim_id):
        """Gives the keys."""
        wanted = {key: first for line, first in self.firsts.items() for key in self.earmarks.get(line, ())}
        owed = {
            key for line, first in self.firsts.items() if first.takes_unfit_keys for key in self.earmarks.get(line, ())
        }
        busy = unit & {*self.holders, *self.pinned, *self.frozen, *self.claimed, *owed}
        held_up = {self.dirty[key] for key in busy if key in self.dirty}
        keys = {
            key for key in unit - busy if (self.dirty[key] not in held_up if key in self.dirty else key in self.failed)
        }
        if not busy and (unit & self.failed or not (keys or unit & wanted.keys())):
            keys = unit
        if keys:
            self.claims[claim_id] = {key: self.dirty.get(key) for key in keys}
        return keys

    def end_claim(self, claim_id, *, has_passed):
        for key, lease_end in self.claims.pop(claim_id, {}).items():
            (self.failed.discard if has_passed else self.failed.add)(key)
            if self.dirty.get(key) == lease_end:
                self.dirty.pop(key, None)
                self.set_aside = {pair for pair in self.set_aside if not has_passed or pair[0] != key}

    def reserve(self, wish):
        """The wish has the keys that the store chose, or none if it refused. Says whether that was right."""

        def is_clear(key):
            ends = [
                each.expires for each in self.in_state("holding", "suspended") if key in each.keys and not each.beats
            ]
            ends += [
                each.ends
                for each in self.reservations.values()
                if key in each.keys and each.starts - self._cleanup(key) < wish.ends
            ]
            return max(ends, default=-inf) + self._cleanup(key) <= wish.starts

        if not self._is_within(wish.user, wish.label, wish.starts, wish.ends):
            return not wish.keys
        if not wish.keys:
            return not any(
                all(sum(all(map(is_clear, keys)) for keys in group.options) >= group.count for group in groups)
                for groups in wish.alternatives
            )
        is_right = all(map(is_clear, wish.keys))
        self.reservations[wish.name] = wish
        return is_right

    def start(self, reservation):
        """Gives "granted" or "refused"."""
        name, wanted, chosen, keys, starts, ends, user, label = reservation
        request = Request(name, wanted, ends - self.now, False, False, 0, user, label)
        if starts > self.now or not self._is_within(user, label, self.now, ends, reserved_after=self.now):
            return "refused"
        offers = [
            self._offer([self._preferring(each, keys, request) for each in groups], request, request.span)
            for groups in chosen
        ]
        offer = next((each for each in (*offers, self._best_offer(request)) if each.obstacle == NO_OBSTACLE), None)
        if not offer:
            return "refused"
        self.requests[request.name] = request
        self._grant(request, offer)
        self.serve()
        self.close(name)
        return "granted"

    def _preferring(self, group, keys, request):
        own = tuple(each for each in group.options if keys.issuperset(each))
        others = tuple(each for each in group.options if each not in own)
        if not group.is_pool:
            return group._replace(options=own + others)
        is_free = all(self._obstacle(key, request, request.span) == NO_OBSTACLE for (key,) in own)
        return group._replace(options=own if is_free else others)

    def _cleanup(self, key):
        return CLEANUP if any(key in unit for unit in self.units) else 0

    def _gap_end(self, keys, request):
        return self._first_need(
            keys,
            (
                each
                for each in self.reservations.values()
                if each.name != request.name and not (request.maintains and each.keys & self.unhealthy)
            ),
        )

    def _first_need(self, keys, reservations):
        return min((each.starts - self._cleanup(key) for each in reservations for key in each.keys & keys), default=inf)

    def ask(self, request, *, waits):
        """Gives "granted", "queued" or "refused"."""
        grade = (offer := self._best_offer(request)).obstacle.grade
        if not self._may_hold(request):
            grade = Grade.BUSY
        waiting_helps = Grade.CLEANING <= grade <= Grade.UNHEALTHY or (grade == Grade.FROZEN and not request.maintains)
        if grade != Grade.FREE and not (waits and waiting_helps):
            return "refused"
        self.requests[request.name] = request
        if grade == Grade.FREE:
            self._grant(request, offer)
            return "granted"
        self._take_ticket(request)
        return "queued"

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
        if request.state in ("holding", "suspended"):
            self._quota_freed(request.user)
            for key in request.keys & set().union(*self.units):
                self.dirty[key] = request.name
                self.set_aside |= {(key, address) for address in request.keys if address.startswith("ip/")}
        request.state = "over"

    def renew(self, request, *, by_heartbeat):
        if request.state == "over" or request.beats != by_heartbeat:
            return False
        expires = self.now + request.minutes if by_heartbeat else request.expires + 60
        earlier = (each for each in request.ends_for if each.name in self.reservations)
        if expires > (
            self._first_need(request.keys, earlier) if by_heartbeat else self._gap_end(request.keys, request)
        ):
            return False
        if not (by_heartbeat or self._may_hold(request, expires)):
            return False
        request.expires = expires
        self.tokens.update(request.keys if request.state == "holding" and not by_heartbeat else ())
        return True

    def keep(self, request, minutes):
        if request.state != "holding" or not request.beats or request.yield_by is not None:
            return False
        if not self._may_hold(request, self.now + minutes):
            return False
        until = min(self.now + minutes, self._gap_end(request.keys, request))
        request.beats, request.expires = False, max(request.expires, until)
        return True

    def give_way(self, request, *, elsewhere=False):
        if request.state != "holding" or request.yield_by is None:
            return
        if elsewhere and request.beats:
            self.end(request, forced=True)
        else:
            request.state, request.yield_by, request.deadline = "suspended", None, inf
            request.alternatives = ((Group(1, (tuple(request.keys),)),),)
            self._take_ticket(request)

    def pin(self, request, service, pin_id):
        """A key has at most one pin of each service."""
        taken = set().union(*(keys for (owner, _), keys in self.pins.items() if owner == service))
        if request.state != "holding" or request.keys & (self.frozen | taken):
            return False
        self.pins[service, pin_id] = request.keys
        return True

    def pass_time(self, minutes):
        self.now += minutes
        for name in [name for name, each in self.reservations.items() if each.ends <= self.now]:
            self.close(name)
        self.stopping = {each for each in self.stopping if each.expires > self.now}
        for each in self.in_state("waiting", "holding", "suspended"):
            if (each.deadline if each.state == "waiting" else each.expires) <= self.now:
                self.end(each, expired=True)
        self.serve()
        for each in self.asked_to_yield:
            if each.beats and each.yield_by <= self.now:
                self.end(each, forced=True)

    def serve(self):
        while any(self._serve(first) for first in self.firsts.values()):
            pass
        self.earmarks = {line: self.earmarks.get(line, frozenset()) for line in self.firsts}
        wanted = set().union(*(self.earmarks[line] for line, first in self.firsts.items() if first.maintains))
        for each in self.in_state("holding"):
            if each.maintains or not each.keys & wanted:
                each.yield_by = None
            elif each.yield_by is None:
                each.yield_by = self.now + GRACE

    def _serve(self, first):
        """Whether anything changed."""
        if first.state == "waiting" and not self._may_hold(first):
            first.is_over_quota, self.earmarks[first.line] = True, frozenset()
            return True
        offer, marked = self._best_offer(first), self.earmarks.get(first.line, frozenset())
        grade = offer.obstacle.grade
        worst = max((self._obstacle(key, first, first.span).grade for key in marked), default=Grade.IMPOSSIBLE)
        if grade == Grade.FREE:
            self.earmarks.pop(first.line, None)
            self._grant(first, offer)
            return True
        if grade == Grade.RESERVED or (grade >= Grade.FROZEN and first.state != "suspended"):
            self.earmarks[first.line] = frozenset()
        elif not marked or (worst >= Grade.UNHEALTHY and grade < worst) or not self._fits(marked, first, first.span):
            self.earmarks[first.line] = offer.named if self._fits(offer.named, first, first.span) else frozenset()
        for behind in self.queue if self.reservations else ():
            is_shorter = behind.line == first.line and behind.span < first.span and not behind.is_over_quota
            if is_shorter and (offer := self._best_offer(behind)).obstacle == NO_OBSTACLE:
                behind.is_over_quota = not self._may_hold(behind)
                if not behind.is_over_quota:
                    self._grant(behind, offer)
                return True
        return self.earmarks[first.line] != marked

    def _fits(self, keys, request, span):
        return request.state == "suspended" or self.now + span <= self._gap_end(keys, request)

    def _grant(self, request, offer):
        if request.state == "waiting":
            request.expires = self.now + request.minutes
            request.ends_for = tuple(
                each for each in self.reservations.values() if not (request.maintains and each.keys & self.unhealthy)
            )
        request.state, request.keys = "holding", offer.keys
        self.tokens.update(request.keys)

    def _take_ticket(self, request):
        self._tickets += 1
        request.ticket = self._tickets

    def _best_offer(self, request):
        for groups in request.alternatives if request.beats else ():
            if (offer := self._offer(groups, request, request.span + USUAL_TERM)).obstacle == NO_OBSTACLE:
                return offer
        offers = [self._offer(groups, request, request.span) for groups in request.alternatives]
        best = [each for each in offers if each.distance == min(offer.distance for offer in offers)]
        favourite = None if best[0].obstacle == NO_OBSTACLE else self.favourites.get(request.line)
        return next((each for each in best if each.named == favourite), best[0])

    def _offer(self, groups, request, span):
        worst, keys, named, lacks = NO_OBSTACLE, set(), set(), False
        for group in groups:
            options = [(max(self._obstacle(key, request, span) for key in each), each) for each in group.options]
            if group.is_pool:  # Whatever holds an address, the pool is only short of it.
                options = [(self._shortage(obstacle, each[0], request), each) for obstacle, each in options]
            chosen = sorted(options, key=lambda option: option[0])[: group.count]
            worst = max(worst, chosen[-1][0] if len(chosen) == group.count else Obstacle(Grade.IMPOSSIBLE))
            lacks |= not group.is_pool and chosen[-1][0] != NO_OBSTACLE
            keys.update(*(each for _, each in chosen))
            named.update(*(each for _, each in chosen if not group.is_pool))
        return Offer(Obstacle(Grade.BUSY) if worst == EARMARKED else worst, frozenset(keys), frozenset(named), lacks)

    def _shortage(self, obstacle, address, request):
        """An address that is in use is not looked up among the reservations."""
        is_in_use = address in {*self.holders, *self.pinned, *(each for _, each in self.set_aside)}
        if obstacle.grade == Grade.RESERVED and not is_in_use:
            return obstacle
        return min(self._present_obstacle(address, request), Obstacle(Grade.BUSY))

    def _obstacle(self, key, request, span):
        reserved = NO_OBSTACLE if self._fits({key}, request, span) else Obstacle(Grade.RESERVED)
        return max(self._present_obstacle(key, request), reserved)

    def _present_obstacle(self, key, request):
        holder = self.holders.get(key)
        if key in self.frozen:
            return Obstacle(Grade.FROZEN)
        if holder and holder.maintains:
            return Obstacle(Grade.MAINTENANCE)
        if key in self.unhealthy and not request.takes_unfit_keys:
            return Obstacle(Grade.UNHEALTHY)
        if holder and not holder.beats:
            return Obstacle(Grade.BOOKED, holder.expires)
        if holder or key in self.pinned:
            return Obstacle(Grade.BUSY)
        ahead = (line for line, first in self.firsts.items() if first.rank < request.rank)
        if any(key in self.earmarks.get(line, ()) for line in ahead):
            return EARMARKED
        is_aside = request.state != "suspended" and any(address == key for _, address in self.set_aside)
        is_dirty = key in self.dirty and not request.takes_unfit_keys
        return Obstacle(Grade.CLEANING) if is_aside or is_dirty or key in self.claimed else NO_OBSTACLE
