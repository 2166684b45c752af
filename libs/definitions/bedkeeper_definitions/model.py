"""The model of an executor definition: the tool names, fields and values that one kind of gateway uses."""

import re
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from bedkeeper.contract.keys import fold
from bedkeeper_common.durations import PositiveDuration

SCHEMA = "executor-definition@1"
JOB_BUILD, SEAT_ADDRESSES = "${job.build}", "${seat.addresses}"
LEASE_VALUE = "lease."

_SECRET = r"\$\{secret:[A-Za-z0-9][\w.-]*\}"


def _json_pointer(text: str) -> str:
    if not re.fullmatch(r"(/([^/~]|~[01])*)+", text):
        raise ValueError("a JSON pointer starts with a slash, such as /task_id")
    return text


def _compiles(text: object, compile_it: ValidatorFunctionWrapHandler) -> object:
    try:
        return compile_it(text)
    except (OverflowError, RecursionError) as error:  # Which `re` raises beside its own error.
        raise ValueError("the pattern repeats or nests too much") from error


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def is_at_least(version: str, since: str) -> bool:
    def numbers(text: str) -> list[int]:
        return [int(each) for each in re.findall(r"[0-9]{1,9}", text)]

    return numbers(version) >= numbers(since)


Pointer = Annotated[str, AfterValidator(_json_pointer)]
Pattern = Annotated[re.Pattern[str], WrapValidator(_compiles)]
Version = Annotated[str, _matching(r"\d+(\.\d+)*", "a version is numbers with dots, in quotes")]
Word = Annotated[str, Field(min_length=1)]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class Call(Part):
    tool: Word
    # Sent as they stand.
    arguments: dict[str, JsonValue] = {}
    # From an argument's name to the value of the job's that it takes.
    bind: dict[str, str] = {}
    # More of those, from a version of the gateway on.
    bind_since: dict[Version, dict[str, str]] = {}
    timeout: PositiveDuration = timedelta(seconds=60)

    @property
    def sources(self) -> set[str]:
        return {source for bindings in (self.bind, *self.bind_since.values()) for source in bindings.values()}

    def bindings(self, version: str) -> dict[str, str]:
        later = [each for since, each in self.bind_since.items() if is_at_least(version, since)]
        return {name: source for bindings in (self.bind, *later) for name, source in bindings.items()}


class Actor(Part):
    header: Annotated[str, _matching(r"[A-Za-z0-9-]+", "a header's name is letters, digits and dashes")]
    pattern: Pattern
    # Whether each job is a holder of its own at the gateway, or all the jobs of a bed are one.
    per: Literal["job", "bed"] = "job"


class Lease(Part):
    acquire: Call
    keep: Call
    release: Call
    # From the answer to acquire. Each is bound as "lease.<name>".
    values: dict[str, Pointer]
    keep_every: PositiveDuration = timedelta(seconds=60)
    # True in the answer to acquire if the holder had the lease already.
    renewed: Pointer | None = None
    # In the answer to acquire, the name of the bed that the gateway serves, if it says so.
    bed: Pointer | None = "/bed"


class Preparation(Call):
    # An older version of the gateway is not asked.
    since: Version = "0"
    ready: Pointer
    # A list of what it checked, and inside each item whether that passed.
    checks: Pointer | None = None
    passed: Pointer | None = None


class Receipt(Part):
    request_id: Pointer
    digest: Pointer
    task_id: Pointer
    stage: Pointer
    reached_device: Pointer
    stages: dict[str, Literal["target_rejected", "unknown"]]
    # The stage at which a request past its deadline is refused, and the flag of a gateway that ignores deadlines.
    deadline_stage: Word
    deadline_ignored: Pointer | None = None


class Reconciliation(Part):
    found: Pointer
    request_id: Pointer
    state: Pointer
    stage: Pointer
    reached_device: Pointer
    digest: Pointer
    task_id: Pointer
    journal_id: Pointer
    subject: Pointer
    gateway_time: Pointer
    gc_before: Pointer
    installs_packages: Pointer = "/installs_packages"
    states: dict[str, Literal["admitting", "started", "refused", "never_started"]]


class Status(Call):
    state: Pointer
    exit_code: Pointer
    log: Pointer
    # In a sentence or two, why a change has failed.
    problem: Pointer | None = "/problem"
    states: dict[str, Literal["running", "done", "lost", "cancelled", "timed_out"]]
    # A run that is done with one of these was stopped for its time.
    timeout_codes: tuple[int, ...] = ()
    # If given, a run that is done with any other code has died, and counts as lost.
    settled_codes: tuple[int, ...] | None = None


class CaseFields(Part):
    id: Pointer
    result: Pointer
    log: Pointer
    stale: Pointer
    sessions: Pointer | None = None
    # In one line, why it did not pass.
    message: Pointer | None = "/message"
    # What the runner's report says of it, in the form that Bedkeeper's gateway gives.
    entries: Pointer | None = "/entries"


class Pages(Part):
    # In the answer to `status`. Where that has no count, the results are asked for whole.
    count: Pointer = "/result_pages"
    # It takes a page's number, from 0, which the answer echoes.
    argument: Word = "page"
    echo: Pointer = "/page"


class Results(Call):
    channel: Pointer
    ready: Word
    # The channel's word for a task that ended before its command, for want of packages, and where the cause is.
    not_installed: Word | None = "packages_not_installed"
    cause: Pointer = "/error"
    request_id: Pointer
    task_id: Pointer
    digest: Pointer
    ownership: Pointer
    own_directory: Word
    cases: Pointer
    case: CaseFields
    # In any letter case.
    words: dict[str, Literal["pass", "fail", "skipped"]]
    # Followed by the case's id.
    end_marker: Word
    # Those of the report's suites.
    properties: Pointer | None = "/properties"
    pages: Pages | None = Pages()


class ProbeCall(Call):
    output: Pointer
    truncated: Pointer | None = None
    rejected: Pointer | None = None
    # The device's address that the gateway reached it at.
    management_address: Pointer | None = None


class Rewrite(Part):
    pattern: Pattern
    to: str


class Probe(Part):
    command: Word
    pattern: Pattern
    # Applied in order to what the pattern captured, where the devices spell it otherwise than the manifest does.
    rewrite: tuple[Rewrite, ...] = ()
    expect: Annotated[
        str,
        _matching(
            rf"{re.escape(JOB_BUILD)}|{re.escape(SEAT_ADDRESSES)}|(?!.*\$\{{).+",
            f"expect is {JOB_BUILD}, {SEAT_ADDRESSES} or plain text",
        ),
    ]

    @model_validator(mode="after")
    def _captures_once(self) -> Self:
        if self.pattern.groups != 1:
            raise ValueError("the pattern needs exactly one capture group")
        return self

    def respell(self, captured: str) -> str:
        for each in self.rewrite:
            captured = each.pattern.sub(each.to.replace("\\", r"\\"), captured)
        return captured


class Seat(Part):
    """An entry of `seats`: maps a device index at the gateway to a device in the manifest."""

    index: int = Field(ge=0)
    device: Word
    # All of them if absent.
    probes: tuple[str, ...] | None = None
    # More of them, for this device alone.
    own_probes: dict[str, Probe] = {}


class Topology(Call):
    devices: Pointer
    # The fields of the answer that make up the export.
    export: tuple[str, ...]
    # Inside a device.
    index: Pointer | None = None


class ChangeCall(Call):
    # The class of change that installs a build, and its parameter for the build.
    upgrade: Word
    build_parameter: Word = "build"
    # For a gateway that takes a JSON document in place of a class and parameters: the one that installs each build.
    documents: dict[str, dict[str, JsonValue]] | None = None
    # Its results list cases, which must all pass.
    has_cases: bool = False
    # After any other exit code, nobody knows what the devices were left with.
    settled_codes: tuple[int, ...]

    def document_for(self, build: str) -> dict[str, JsonValue] | None:
        return next((each for name, each in (self.documents or {}).items() if fold(name) == fold(build)), None)


class RetryWhen(Part):
    pointer: Pointer
    # null stands for a missing field too.
    values: tuple[str | bool | None, ...]


class SideEffect(Part):
    name: Word
    marker: Word | None = None


class Certificate(Part):
    version: str
    # The id of a job.
    evidence: str


class Definition(Part):
    schema_: Literal["executor-definition@1"] = Field(alias="schema")
    target: Annotated[
        str, _matching(rf"https?://([^\s$@]|{_SECRET})+", "give an http or https URL, with no user or password in it")
    ]
    credential: Annotated[str, _matching(_SECRET, "give the key as ${secret:NAME}, and never the key itself")] = ""
    # The agent that runs this gateway. Then it takes no key, and only the target's path counts.
    agent: str = ""
    ca: str = ""
    insecure: bool = False
    actor: Actor
    refused_tools: tuple[str, ...]
    # True in an answer that is no refusal, and a refusal's words.
    success: Pointer
    error: Pointer

    lease: Lease
    prepare: Preparation | None = None
    # Sends a large bundle ahead of its submit, a part at a time.
    upload: Call | None = None
    # The same for the image of a change.
    upload_image: Call | None = None
    submit: Call
    receipt: Receipt
    request: Call
    reconciliation: Reconciliation
    status: Status
    results: Results
    cancel: Call | None = None
    # The target also streams a task's output and files, as Bedkeeper's own gateway does.
    downloads: bool = False
    probe: ProbeCall
    topology: Topology | None = None
    change: ChangeCall | None = None

    # From the commit of an attempt to its not_after.
    deadline: PositiveDuration = timedelta(minutes=2)
    clock_skew_ms: int = Field(ge=0, le=3_600_000)
    retry_safety: Literal["never_resend"]
    read_retry_when: tuple[RetryWhen, ...] = ()

    probes: dict[str, Probe] = {}
    seats: tuple[Seat, ...] = ()
    side_effects: tuple[SideEffect, ...] = ()
    changes: tuple[str, ...] = ()
    premises: dict[Literal["requests_recorded", "deadlines_enforced", "results_belong"], Certificate] = {}

    def probes_of(self, seat: Seat) -> dict[str, Probe]:
        common = {name: probe for name, probe in self.probes.items() if seat.probes is None or name in seat.probes}
        return common | seat.own_probes

    def probe_named(self, name: str, device: str) -> Probe:
        own = (seat.own_probes for seat in self.seats if name in seat.own_probes and fold(seat.device) == fold(device))
        return next(own, self.probes)[name]

    @property
    def can_limit_time(self) -> bool:
        return self.cancel is not None or "time_limit_s" in self.submit.sources
