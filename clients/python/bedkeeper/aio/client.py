"""The asyncio client. It only lists the blocking client's calls: every rule stays in the blocking code."""

from __future__ import annotations

from typing import Any

from bedkeeper import client
from bedkeeper.aio.forms import AsyncForm, awaitable, awaitable_as, enterable_as, iterable, with_arguments_of
from bedkeeper.aio.holding import Booking, HeldBed, Holding, Instrument
from bedkeeper.resources import agents, documents, gateways, jobs, leases, logins, notices, reservations, users, waits


class Leases(AsyncForm):
    get = awaitable(leases.Leases.get)
    live = iterable(leases.Leases.live)
    history = iterable(leases.Leases.history)
    page_of_history = awaitable(leases.Leases.page_of_history)
    usage = awaitable(leases.Leases.usage)
    watch = iterable(leases.Leases.watch)
    queue = iterable(leases.Leases.queue)
    lock = awaitable(leases.Leases.lock)
    hold = enterable_as(Holding, leases.Leases.hold)
    checkpoint = awaitable(leases.Leases.checkpoint)
    give_way = awaitable(leases.Leases.give_way)
    freeze = awaitable(leases.Leases.freeze)
    thaw = awaitable(leases.Leases.thaw)
    key_states = iterable(leases.Leases.key_states)
    marks_left_by = awaitable(leases.Leases.marks_left_by)
    closure = awaitable(leases.Leases.closure)
    reopen = awaitable(leases.Leases.reopen)
    check_fence = awaitable(leases.Leases.check_fence)
    transfer = awaitable(leases.Leases.transfer)
    share = awaitable(leases.Leases.share)
    unshare = awaitable(leases.Leases.unshare)
    force_release = awaitable(leases.Leases.force_release)
    audit = awaitable(leases.Leases.audit)
    prune = awaitable(leases.Leases.prune)
    id_of = awaitable(leases.Leases.id_of)
    run_id_of = awaitable(leases.Leases.run_id_of)


class Documents(AsyncForm):
    put = awaitable(documents.Documents.put)
    import_files = awaitable(documents.Documents.import_files)
    get = awaitable(documents.Documents.get)
    current = iterable(documents.Documents.current)
    history = iterable(documents.Documents.history)


class Users(AsyncForm):
    me = awaitable(users.Users.me)
    token_warning = awaitable(users.Users.token_warning)
    current_token = awaitable(users.Users.current_token)
    add = awaitable(users.Users.add)
    update = awaitable(users.Users.update)
    disable = awaitable(users.Users.disable)
    enable = awaitable(users.Users.enable)
    link = awaitable(users.Users.link)
    history = iterable(users.Users.history)
    all = iterable(users.Users.all)
    issue_token = awaitable(users.Users.issue_token)
    tokens = iterable(users.Users.tokens)
    refusals = iterable(users.Users.refusals)
    revoke_token = awaitable(users.Users.revoke_token)
    revoke_all_tokens = awaitable(users.Users.revoke_all_tokens)


class Notices(AsyncForm):
    all = iterable(notices.Notices.all)
    muted = awaitable(notices.Notices.muted)
    mute = awaitable(notices.Notices.mute)
    unmute = awaitable(notices.Notices.unmute)


class Destinations(AsyncForm):
    put = awaitable(notices.Destinations.put)
    all = awaitable(notices.Destinations.all)
    test = awaitable(notices.Destinations.test)
    remove = awaitable(notices.Destinations.remove)


class Agents(AsyncForm):
    add = awaitable(agents.Agents.add)
    get = awaitable(agents.Agents.get)
    all = iterable(agents.Agents.all)
    remove = awaitable(agents.Agents.remove)


class Jobs(AsyncForm):
    submit = awaitable(jobs.Jobs.submit)
    precheck = awaitable(jobs.Jobs.precheck)
    conformance = awaitable(jobs.Jobs.conformance)
    observe = awaitable(jobs.Jobs.observe)
    upgrade = awaitable(jobs.Jobs.upgrade)
    change = awaitable(jobs.Jobs.change)
    follow = iterable(jobs.Jobs.follow)
    wait = awaitable(jobs.Jobs.wait)
    get = awaitable(jobs.Jobs.get)
    all = iterable(jobs.Jobs.all)
    page = awaitable(jobs.Jobs.page)
    logs = awaitable(jobs.Jobs.logs)
    report = iterable(jobs.Jobs.report)
    output = iterable(jobs.Jobs.output)
    files = awaitable(jobs.Jobs.files)
    page_of_files = awaitable(jobs.Jobs.page_of_files)
    read_file = iterable(jobs.Jobs.read_file)
    download = awaitable(jobs.Jobs.download)
    evidence = awaitable(jobs.Jobs.evidence)
    cancel = awaitable(jobs.Jobs.cancel)
    resume = awaitable(jobs.Jobs.resume)
    retry = awaitable(jobs.Jobs.retry)
    dispose = awaitable(jobs.Jobs.dispose)
    certify = awaitable(jobs.Jobs.certify)
    prune = awaitable(jobs.Jobs.prune)


class Waits(AsyncForm):
    book = awaitable(waits.Waits.book)
    get = awaitable(waits.Waits.get)
    all = iterable(waits.Waits.all)
    cancel = awaitable(waits.Waits.cancel)
    booking = awaitable_as(Booking, waits.Waits.booking)


class Reservations(AsyncForm):
    book = awaitable(reservations.Reservations.book)
    get = awaitable(reservations.Reservations.get)
    all = iterable(reservations.Reservations.all)
    soon = awaitable(reservations.Reservations.soon)
    cancel = awaitable(reservations.Reservations.cancel)
    booking = awaitable_as(Booking, reservations.Reservations.booking)
    calendar = awaitable(reservations.Reservations.calendar)
    schedules = awaitable(reservations.Reservations.schedules)


class Logins(AsyncForm):
    leases_on = awaitable(logins.Logins.leases_on)
    on_bed = iterable(logins.Logins.on_bed)
    ssh = awaitable(logins.Logins.ssh)
    console = awaitable(logins.Logins.console)
    find = awaitable(logins.Logins.find)
    holding = awaitable(logins.Logins.holding)
    facts = awaitable(logins.Logins.facts)
    events = iterable(logins.Logins.events)


class Gateways(AsyncForm):
    connect = awaitable(gateways.Gateways.connect)


class Client(AsyncForm):
    """`bedkeeper.Client` for asyncio. Cancelling a call withdraws what it queued and gives back what it was granted."""

    @with_arguments_of(client.Client)
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(blocking := client.Client(*arguments, **options))
        self.leases = Leases(blocking.leases)
        self.documents = Documents(blocking.documents)
        self.users = Users(blocking.users)
        self.notices = Notices(blocking.notices)
        self.destinations = Destinations(blocking.destinations)
        self.agents = Agents(blocking.agents)
        self.jobs = Jobs(blocking.jobs)
        self.waits = Waits(blocking.waits)
        self.reservations = Reservations(blocking.reservations)
        self.logins = Logins(blocking.logins)
        self.gateways = Gateways(blocking.gateways)

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    close = awaitable(client.Client.close)
    search = awaitable(client.Client.search)
    facts = awaitable(client.Client.facts)
    book = awaitable_as(Booking, client.Client.book)
    hold = enterable_as(HeldBed, client.Client.hold)
    borrow = enterable_as(HeldBed, client.Client.borrow)
    extend = awaitable(client.Client.extend)
    release = awaitable(client.Client.release)
    cancel = awaitable(client.Client.cancel)
    connect_bed = awaitable(client.Client.connect_bed)
    connect_beds = iterable(client.Client.connect_beds)
    beds = awaitable(client.Client.beds)
    bed_names = awaitable(client.Client.bed_names)
    page_of_beds = awaitable(client.Client.page_of_beds)
    bed = awaitable(client.Client.bed)
    check = awaitable(client.Client.check)
    report = awaitable(client.Client.report)
    usage = awaitable(client.Client.usage)
    power = awaitable(client.Client.power)
    instrument = awaitable_as(Instrument, client.Client.instrument)
    locate = awaitable(client.Client.locate)
    freeze = awaitable(client.Client.freeze)
    thaw = awaitable(client.Client.thaw)
    device_states = awaitable(client.Client.device_states)
    reopen = awaitable(client.Client.reopen)
    start_run = awaitable(client.Client.start_run)
    run = awaitable(client.Client.run)
    runs = iterable(client.Client.runs)
    replay = awaitable(client.Client.replay)
