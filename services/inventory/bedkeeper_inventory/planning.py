"""From a booking need to alternatives for the lease service, and from granted keys back to devices and addresses."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, takewhile
from typing import TypeAlias

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import AddressRange, AlternativeList, Group, KeySet, LeasePart
from bedkeeper.contract.keys import MAX_KEYS, MAX_OPTION_KEYS, fold, network_of
from bedkeeper.errors import AddressesExhausted, BedkeeperError, BuildMismatch, NoMatchingBed
from bedkeeper_inventory import facts, matching
from bedkeeper_inventory.addresses import Network, address_at, address_in, keys_on
from bedkeeper_inventory.bed_index import BedIndex
from bedkeeper_inventory.build_advice import advice_on_builds
from bedkeeper_inventory.manifest.model import Bed, Manifest
from bedkeeper_inventory.matching import Candidate, DeviceChoice, Mismatch, Option
from bedkeeper_inventory.needs import address_requirements, beds_asked_for, requirement_of
from bedkeeper_inventory.policy.choosing import kept_out


@dataclass(frozen=True, slots=True)
class _Fit:
    candidate: Candidate
    # In the order asked for.
    addresses: Mapping[Network, int]

    @property
    def narrowest_first(self) -> list[tuple[Network, int]]:
        """So that a wide subnet does not use up the narrow one inside it."""
        return sorted(self.addresses.items(), key=lambda each: -each[0].prefixlen)


@dataclass(frozen=True, slots=True)
class _Unfit:
    miss: Mismatch
    kind: type[BedkeeperError] = NoMatchingBed
    # If it was turned down for its build.
    candidate: Candidate | None = None


# A bed that may be had at that verdict, and one that can.
_Lead: TypeAlias = tuple[api.BuildVerdict.ValueType, Bed]
_Way: TypeAlias = tuple[api.BuildVerdict.ValueType, _Fit]


class Planner:
    def __init__(self, manifest: Manifest, booking: api.BookingNeed, *, follows_pools: bool = True) -> None:
        self._manifest = manifest
        self._named, self._count = beds_asked_for(booking, manifest)
        self._requirement = replace(requirement_of(booking.need, manifest), is_for_maintenance=booking.for_maintenance)
        self._addresses = address_requirements(booking.addresses)
        self._follows_pools = follows_pools and not self._named
        self._teams = list(booking.teams)
        self._is_for_job = booking.for_job
        self._allows_doubt = booking.allow_doubt
        self._avoided = set(map(fold, booking.avoid_beds))
        self._worst_allowed = api.BUILD_VERDICT_MATCH
        if booking.allow_upgrade:
            self._worst_allowed = api.BUILD_VERDICT_NEEDS_UPGRADE
        elif booking.allow_no_record or booking.bed:
            self._worst_allowed = api.BUILD_VERDICT_NO_RECORD

    def alternatives(self, index: BedIndex, most: int = 0, longest_tie: int = 0) -> AlternativeList:
        """Suitable beds by verdict, then certified if it is for a job, then fewest spare devices, then name.

        With `most`, the start of that list: so many for each bed to take. Beds further on are not looked at, unless
        at most `longest_tie` of them tie with the last. Beds in doubt come last if they are allowed, and otherwise
        only if there are too few others. A bed that lacks the upgrade that a job needs is listed only if no other is.
        """
        index.conditions.require_known_names(self._requirement.conditions)
        most = 0 if self._named else most * self._count
        ways = self._first_ways(self._candidates(index, in_doubt=False), most, longest_tie)
        if (self._allows_doubt or len(_names_in(ways)) < self._count) and not 0 < most <= len(ways):
            ways += self._first_ways(self._candidates(index, in_doubt=True), most and most - len(ways), longest_tie)
        for in_doubt in (False, True):
            ways = ways or self._first_ways(
                self._candidates(index, in_doubt=in_doubt, lacks_upgrade=True), most, longest_tie
            )
        if len(names := _names_in(ways)) < self._count:
            raise self._shortage(names)
        if self._named:
            ways.sort(key=lambda way: [bed.name for bed in self._named].index(way[1].candidate.bed.name))
        listed = self._listed(ways)
        listed.count = self._count if self._count > 1 else 0
        if longest_tie and not self._named:
            ranks = [self._rank(verdict, fit.candidate.bed) for verdict, fit in ways]
            for alternative, (before, rank) in zip(listed.alternatives[1:], pairwise(ranks), strict=True):
                alternative.ties_with_previous = rank == before
        return listed

    def may_have_more(self, listed: AlternativeList, most: int) -> bool:
        return not self._named and 0 < most * self._count <= len(listed.alternatives)

    def matches_in_doubt(self, index: BedIndex) -> bool:
        return not self._named and any(self._ways(index, in_doubt=True))

    def passes_over(self, bed_name: str, index: BedIndex) -> bool:
        if self._allows_doubt or not self._manifest.bed(bed_name).is_in_doubt:
            return False
        # A bed is listed at most once for each verdict.
        others = islice(self._ways(index, in_doubt=False), self._count * len(api.BuildVerdict.values()))
        return len(_names_in(others)) >= self._count

    def offers_of(self, bed: Bed) -> list[tuple[api.BuildVerdict.ValueType, AlternativeList]]:
        """All that one bed adds to the list."""
        if isinstance(fit := self._fit(bed), _Unfit):
            return []
        return [(verdict, self._listed([(verdict, fit)])) for verdict in self._verdicts(fit.candidate)]

    def _ways(self, index: BedIndex, *, in_doubt: bool) -> Iterator[_Way]:
        return self._fitting(self._candidates(index, in_doubt=in_doubt))

    def _candidates(self, index: BedIndex, *, in_doubt: bool, lacks_upgrade: bool = False) -> Iterator[_Lead]:
        # A bed is listed once for each verdict that it can be had at, so that any free match beats every upgrade.
        for verdict in api.BuildVerdict.values() if self._requirement.build else [api.BUILD_VERDICT_UNSPECIFIED]:
            if verdict > self._worst_allowed or (self._requirement.build and not verdict):
                continue
            names = index.candidates(self._requirement, verdict, is_for_job=self._is_for_job, in_doubt=in_doubt)
            for bed in self._named or map(self._manifest.beds.__getitem__, names):
                if bed.is_in_doubt == in_doubt and self._lacks_upgrade(verdict, bed) == lacks_upgrade:
                    yield verdict, bed

    def _lacks_upgrade(self, verdict: api.BuildVerdict.ValueType, bed: Bed) -> bool:
        """A job may still run there, if its probe finds the build after all."""
        return self._is_for_job and verdict == api.BUILD_VERDICT_NEEDS_UPGRADE and not bed.may_be_upgraded

    def _fitting(self, leads: Iterable[_Lead]) -> Iterator[_Way]:
        for verdict, bed in leads:
            if isinstance(fit := self._fit(bed), _Fit) and verdict in self._verdicts(fit.candidate):
                yield verdict, fit

    def _first_ways(self, leads: Iterator[_Lead], most: int, longest_tie: int) -> list[_Way]:
        ways = list(islice(self._fitting(leads), most or None))
        if ways and longest_tie:
            last = self._rank(ways[-1][0], ways[-1][1].candidate.bed)
            # They are counted before any is matched, which costs far more.
            tied = list(islice(takewhile(lambda lead: self._rank(*lead) == last, leads), longest_tie + 1))
            if len(tied) <= longest_tie:
                ways += self._fitting(tied)
        return ways

    def _rank(self, verdict: api.BuildVerdict.ValueType, bed: Bed) -> tuple[int, ...]:
        """All that `BedIndex.candidates` orders by, but the name."""
        is_certified = self._is_for_job and bed.job_executor in self._manifest.certified
        size = len(bed.devices) if self._is_for_job or self._requirement.counts else 0
        return bed.is_in_doubt, verdict, is_certified, size

    def _listed(self, ways: Iterable[_Way]) -> AlternativeList:
        listed = AlternativeList()
        pools: dict[tuple[str, Network], int] = {}
        for verdict, fit in ways:
            groups = [group for choice in fit.candidate.choices if (group := _group(choice, verdict))]
            for subnet, count in fit.narrowest_first:
                pool = pools.setdefault((fit.candidate.bed.network, subnet), len(pools))
                groups.append(Group(count=count, pool=pool))
            listed.alternatives.add(label=fit.candidate.bed.name, groups=groups)
        for network, subnet in pools:
            intervals = self._manifest.pool(subnet, network).intervals
            ranges = [
                AddressRange(first=str(address_at(first)), last=str(address_at(last))) for first, last in intervals
            ]
            listed.pools.add(label=str(subnet), ranges=ranges, network=network)
        return listed

    def describe(self, bed_name: str, granted: Sequence[str]) -> api.Booking:
        """Raises unless this plan could have given these keys."""
        fit = self._fit(self._manifest.bed(bed_name))
        if isinstance(fit, _Unfit):
            raise NoMatchingBed(f"{fit.miss.bed.name} {' and '.join(fit.miss.reasons)}. Book again.")
        granted = keys_on(network := fit.candidate.bed.network, granted)
        for address in filter(None, map(address_in, granted)):
            if address in self._manifest.in_use_on(network):
                raise NoMatchingBed(f"{address} has been seen in use on a device. Book again, for another address.")
        chosen = [option for choice in fit.candidate.choices for option in _chosen(choice, set(granted))]
        addresses = self._booked_addresses(fit, granted)
        device_keys = {key for option in chosen for key in option.keys}
        if (
            len(chosen) != sum(choice.count for choice in fit.candidate.choices)
            or len(addresses) != sum(fit.addresses.values())
            or len(device_keys) + len(addresses) != len(granted)
            or matching.verdict_of(chosen) > self._worst_allowed
        ):
            raise NoMatchingBed(f"By this manifest, the lease's keys on {bed_name} do not meet the need. Book again.")
        bed = fit.candidate.bed
        return api.Booking(
            bed=bed.name,
            build=matching.judgement(chosen),
            devices=[facts.device_message(option.device) for option in chosen],
            addresses=addresses,
            facts=facts.declared_facts(bed),
        )

    def describe_several(self, parts: Sequence[LeasePart], keys: Sequence[str]) -> api.Booking:
        gained = set(keys).difference(*(part.keys for part in parts))
        first, *others = [self.describe(part.label, self._present_keys(part, keys, gained)) for part in parts]
        first.other_beds.extend(others)
        return first

    def _present_keys(self, part: LeasePart, keys: Sequence[str], gained: set[str]) -> list[str]:
        """A new manifest adds keys to a lease and not to its parts: new devices, and its addresses on a new network."""
        devices = () if self._requirement.counts else self._manifest.bed(part.label).devices
        own = {key for device in devices for key in self._requirement.keys_of(device)}
        addresses = set(filter(None, map(address_in, part.keys)))
        own |= {key for key in gained if address_in(key) in addresses}
        return [*part.keys, *(key for key in keys if key in own and key not in part.keys)]

    def _booked_addresses(self, fit: _Fit, granted: Sequence[str]) -> list[api.BookedAddress]:
        network = fit.candidate.bed.network
        left = filter(None, (address_in(key) for key in granted if network_of(key) == network))
        taken = {subnet: [a for _, a in zip(range(count), left, strict=False)] for subnet, count in fit.narrowest_first}
        return [
            api.BookedAddress(address=str(address), prefix_length=subnet.prefixlen, subnet=str(subnet))
            for subnet in fit.addresses
            for address in taken[subnet]
            if address in self._manifest.pool(subnet, network)
        ]

    def _match(self, bed: Bed) -> Candidate | Mismatch:
        if self._follows_pools and (miss := kept_out(self._manifest, bed, self._requirement, self._teams)):
            return miss
        if fold(bed.name) in self._avoided:
            return Mismatch(bed, ("has been tried",))
        if self._is_for_job and not bed.job_executor:
            return Mismatch(bed, ("has no gateway connected",), distance=1)
        matched = matching.match(bed, self._requirement)
        return (
            matching.match(bed, replace(self._requirement, counts={}))
            if self._is_for_job and isinstance(matched, Candidate)
            else matched
        )

    def _fit(self, bed: Bed) -> _Fit | _Unfit:
        candidate = self._match(bed)
        if isinstance(candidate, Mismatch):
            return _Unfit(candidate)
        if candidate.withheld:
            return _Unfit(Mismatch(bed, (candidate.withheld,)))
        if matching.verdict_of(candidate.best_options) > self._worst_allowed:
            words = matching.describe_mismatch(bed, candidate.best_options, self._requirement.build)
            return _Unfit(Mismatch(bed, (words,)), BuildMismatch, candidate)
        return self._fit_whatever_the_build(candidate)

    def _fit_whatever_the_build(self, candidate: Candidate) -> _Fit | _Unfit:
        bed = candidate.bed
        addresses = self._address_counts(bed)
        if isinstance(addresses, _Unfit):
            return addresses
        reason = _why_not_leasable(candidate, sum(addresses.values()), 1 if self._named else self._count)
        return _Unfit(Mismatch(bed, (reason,))) if reason else _Fit(candidate, addresses)

    def _address_counts(self, bed: Bed) -> Mapping[Network, int] | _Unfit:
        counts: Counter[Network] = Counter()
        for requirement in self._addresses:
            subnet = requirement.subnet or facts.first_listener_subnet(bed)
            if subnet is None or subnet not in bed.subnets:
                lacking = f"no subnet {subnet}" if subnet else "no listener subnet to take addresses from by default"
                return _Unfit(
                    Mismatch(bed, (f"has {lacking} (its subnets: {', '.join(map(str, bed.subnets)) or 'none'})",))
                )
            counts[subnet] += requirement.count
            if (most := self._manifest.pool(subnet, bed.network).size) < counts[subnet]:
                reason = f"has {most} addresses to hand out in {subnet}, not {counts[subnet]}"
                return _Unfit(Mismatch(bed, (reason,), distance=-1), AddressesExhausted)
        return counts

    def _verdicts(self, candidate: Candidate) -> list[api.BuildVerdict.ValueType]:
        best = matching.verdict_of(candidate.best_options)
        verdicts = {option.verdict for choice in candidate.choices for option in choice.options}
        return sorted(verdict for verdict in verdicts if best <= verdict <= self._worst_allowed)

    def _shortage(self, suitable: Sequence[str]) -> BedkeeperError:
        tried = map(self._fit, self._named or self._manifest.beds.values())
        unfit = [each for each in tried if isinstance(each, _Unfit)]
        if self._named or not suitable:
            return self._refusal(unfit)
        return NoMatchingBed(
            f"{self._count} beds are asked for, and only {', '.join(suitable)} could meet the need. Ask for fewer."
        )

    def _refusal(self, unfit: Sequence[_Unfit]) -> BedkeeperError:
        def first(kind: type[BedkeeperError]) -> str:
            return next((f"{each.miss.bed.name} {each.miss.reasons[0]}" for each in unfit if each.kind is kind), "")

        if short := first(AddressesExhausted):
            return AddressesExhausted(f"{short}. Nothing was booked. Ask for fewer, or in another subnet.")
        advice = advice_on_builds(
            filter(None, (each.candidate for each in unfit)),
            lambda candidate: isinstance(self._fit_whatever_the_build(candidate), _Fit),
            is_for_job=self._is_for_job,
        )
        if self._named and (mismatch := first(BuildMismatch)):
            return BuildMismatch(f"{mismatch}. {advice or 'Choose another bed.'}")
        return matching.no_matching_bed([each.miss for each in unfit], advice)


def _names_in(ways: Iterable[_Way]) -> list[str]:
    return list(dict.fromkeys(fit.candidate.bed.name for _, fit in ways))


def _why_not_leasable(candidate: Candidate, addresses: int, beds: int) -> str:
    sizes = [(choice.count, sorted(len(o.keys) for o in choice.options)) for choice in candidate.choices]
    most = addresses + sum(sum(each[-count:]) for count, each in sizes)
    if most * beds > MAX_KEYS or sum(sum(each) for _, each in sizes) > MAX_OPTION_KEYS:
        return f"would need more than the {MAX_KEYS:,} keys that a lease can hold"
    if not addresses and all(sum(each[:count]) == 0 for count, each in sizes):
        return "can meet it with devices that are shared, and those need no booking"
    return ""


def _group(choice: DeviceChoice, worst: api.BuildVerdict.ValueType) -> Group | None:
    options = [option.keys for option in choice.options if option.verdict <= worst]
    count = choice.count - options.count(())
    return Group(count=count, options=[KeySet(keys=keys) for keys in options if keys]) if count > 0 else None


def _chosen(choice: DeviceChoice, granted: set[str]) -> Iterable[Option]:
    booked = [o for o in choice.options if o.keys and granted.issuperset(o.keys)]
    return (booked + [option for option in choice.options if not option.keys])[: choice.count]
