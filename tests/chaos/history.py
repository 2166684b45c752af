"""What a run under faults leaves for the checks. Times are seconds on the one clock of this machine."""

from dataclasses import dataclass, field


@dataclass
class Call:
    """One call of the Python client, with all its retries."""

    actor: str
    action: str
    began: float = 0
    ended: float = 0
    # The reason, if it failed.
    error: str = ""
    message: str = ""
    # The error says that nothing was changed.
    is_refusal: bool = False
    # The request id. It is also the lease's note, and what a device hears.
    tag: str = ""
    lease_id: str = ""
    keys: list = field(default_factory=list)
    expires_at: float = 0
    run_id: str = ""
    job_id: str = ""
    reservation_id: str = ""
    wait_id: str = ""
    # An instrument's reply, a job's outcome, a wait's state, a file's digest, or what a holder found on its device.
    result: str = ""
    # Whether the job that it followed did.
    has_succeeded: bool = False
    # How many beds it asked for, and the first names of those that would do, if not all would.
    bed_count: int = 0
    beds_allowed: list = field(default_factory=list)
    # Those that a page said were its user's.
    leases_shown: list = field(default_factory=list)


@dataclass
class Event:
    """A row of the lease service's log."""

    sequence: int
    at: float
    kind: str
    lease_id: str = ""
    # By key, after the event.
    tokens: dict = field(default_factory=dict)
    pinned: list = field(default_factory=list)
    holder: str = ""
    note: str = ""
    cause: str = ""
    frozen: list = field(default_factory=list)
    # The lease's, after the event.
    state: str = "active"
    expires_at: float = 0
    reservation_id: str = ""
    colleagues: list = field(default_factory=list)
    is_booking_after_wait: bool = False
    actor: str = ""
    acted_by: str = ""


@dataclass
class Wait:
    """As it stands at the end."""

    wait_id: str
    tag: str
    state: str
    owner: str
    lease_id: str = ""
    deadline: float = 0
    ended_at: float = 0
    acted_by: str = ""


@dataclass
class Notice:
    """What the webhook took."""

    notice_id: str
    kind: str
    user: str = ""
    # The id of its job, or else of its reservation, or else of its lease.
    subject: str = ""
    at: float = 0


@dataclass
class Reservation:
    """As it stands at the end."""

    reservation_id: str
    keys: list
    created_at: float
    starts_at: float
    ends_at: float
    state: str = "started"
    # When it started, was cancelled or was missed.
    closed_at: float = 0
    lease_id: str = ""
    # Its keys are then those that it started on.
    has_moved: bool = False


@dataclass
class Arrival:
    """What a device itself noted."""

    tag: str
    hardware: str
    # None if the device notes no time.
    at: float | None = None
    # "login" for a command that a job sent through its login, and "image" for an install from a file.
    way: str = ""
    # Of the image.
    digest: str = ""


@dataclass
class Loss:
    """Of a user's tokens or rights."""

    user: str
    way: str
    at: float
    # When every service must have heard of it. 0 if the run ended first.
    heard_by: float = 0


@dataclass
class Job:
    """As it stands at the end."""

    job_id: str
    state: str = "ended"
    outcome: str = ""
    succeeded: bool = False
    lease_id: str = ""
    next_action: str = ""
    next_job_id: str = ""
    owner: str = ""
    acted_by: str = ""
    # The digest of the hub's copy of the file that it wrote, or why there is none.
    capture: str = ""


@dataclass
class History:
    seed: int = 0
    faults: list = field(default_factory=list)
    # When the last fault was over.
    calm_since: float = 0
    # When each standby was promoted, and whether the lab had declared its replication synchronous.
    failovers: list = field(default_factory=list)
    is_synchronous: bool = False
    # What each key stands for, where manifests have given one thing several keys.
    hardware: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)
    events: list = field(default_factory=list)
    # The sequence, kind and lease of each event that a watcher was given.
    watched: list = field(default_factory=list)
    # When it was given each.
    watched_at: list = field(default_factory=list)
    arrivals: list = field(default_factory=list)
    # The lease, the user and the time of each line that a login brought to its device.
    typed: list = field(default_factory=list)
    # The same for the console, with the time at which each was sent.
    console_lines: list = field(default_factory=list)
    # The lease with its holder, and each line that the console showed to them or their colleague.
    screens: list = field(default_factory=list)
    losses: list = field(default_factory=list)
    # "off" or "on", and the time, of each command that the login bed's outlet got.
    switchings: list = field(default_factory=list)
    # The key, "began" or "done", and the time of each step of a reset, as its device noted it.
    resets: list = field(default_factory=list)
    reset_keys: list = field(default_factory=list)
    runs: list = field(default_factory=list)
    jobs: list = field(default_factory=list)
    reservations: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    notices: list = field(default_factory=list)
    # The ids of those that the hub has.
    notices_stored: list = field(default_factory=list)
    # The people for whom the portal acts, and one whom it names without the right.
    represented: list = field(default_factory=list)
    stranger: str = "stranger"
    # The users of the one team that has a limit, and how many beds they may have together.
    team: list = field(default_factory=list)
    team_limit: int = 0
    # From each key that is held or pinned at the end, to the leases that do so.
    keys_left: dict = field(default_factory=dict)
    breakages: list = field(default_factory=list)

    def hardware_of(self, key):
        return self.hardware.get(key, key)
