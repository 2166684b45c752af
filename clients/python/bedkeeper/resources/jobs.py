"""`Client.jobs`: running bundles, observing, upgrading and changing."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Union

from typing_extensions import TypeAlias, Unpack

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as api
from bedkeeper.api.dispatch.v1 import job_pb2
from bedkeeper.api.dispatch.v1.job_pb2 import Job, Order
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import StartRunRequest
from bedkeeper.api.orchestrator.v1.run_pb2 import BedJob, Parameters
from bedkeeper.bookings import Booking
from bedkeeper.contract.bundles import MAX_LEFT_OUT, PART_BYTES, require_size
from bedkeeper.contract.job_words import left_out_words
from bedkeeper.errors import Incomplete, InvalidArgument
from bedkeeper.holding.acquiring import start_run
from bedkeeper.resources import job_files
from bedkeeper.resources.images import upload_image
from bedkeeper.resources.leases import Leases
from bedkeeper.resources.options import BookingOptions, DurationLike, acquire_of, duration_of
from bedkeeper.resources.packing import Packed, pack
from bedkeeper.transport.cancellation import undo_if_cancelled, uninterruptible
from bedkeeper.transport.connection import Connection
from bedkeeper.transport.streams import Stream

JobReference: TypeAlias = Union[Job, str]
# A booking, its run's id, or its bed's name.
RunReference: TypeAlias = Union[Booking, str]

_UPLOAD_TIMEOUT = timedelta(minutes=10)

_log = logging.getLogger(__name__)


class Jobs:
    """The calls that start a job do not wait for its end, and the job goes on whatever the client does.

    Each runs under the booking `run`, or else takes a lease of its own with the options of `Client.book`. With a
    `wait`, the call returns when the job has its bed, or with `detach` as soon as it is in the queue.
    """

    def __init__(self, connection: Connection, leases: Leases) -> None:
        self._connection = connection
        self._leases = leases

    def submit(
        self,
        bundle: Path | str | bytes,
        bed: str | None = None,
        *,
        run: RunReference | None = None,
        arguments: Sequence[str] = (),
        parameters: Mapping[str, str] | None = None,
        time_limit: DurationLike | None = None,
        rerun: bool = False,
        keep_on_failure: DurationLike | None = None,
        image: Path | str | None = None,
        detach: bool = False,
        request_id: str = "",
        **options: Unpack[BookingOptions],
    ) -> Job:
        """Run a folder, a file or an archive's bytes, at most once.

        Test files that packing leaves out are logged as a warning, and are in the job's `order.left_out`.
        With `keep_on_failure`, the lease of a job that runs and fails becomes your booking: see `Job.kept_until`.
        With `allow_upgrade`, `image` is the file that the upgrade installs if the bed lacks the build.
        """
        if image is not None and not (options.get("allow_upgrade") and (run or options.get("build"))):
            raise InvalidArgument("An image is installed only by an upgrade. Add --allow-upgrade and --build.")
        order = Order(arguments=arguments, parameters=parameters, time_limit=duration_of(time_limit), rerun=rerun)
        order.MergeFrom(Order(keep_on_failure=duration_of(keep_on_failure)))
        packed = Packed(bundle) if isinstance(bundle, bytes) else pack(Path(bundle))
        require_size(len(packed.content))
        if packed.left_out:
            order.left_out.update(islice(packed.left_out.items(), MAX_LEFT_OUT))
            order.left_out_count = len(packed.left_out)
            _log.warning("%s", "\n".join(left_out_words(order)))
        order.bundle_digest = self._upload(packed.content)
        order.MergeFrom(Order(image=self._upload_image(image)))
        return self._start("bed_job", order, bed, run, request_id, options, detach=detach)

    def precheck(
        self, bed: str | None = None, *, run: RunReference | None = None, **options: Unpack[BookingOptions]
    ) -> Job:
        """All that comes before a submit, and no submit."""
        return self._start("bed_job", Order(kind=job_pb2.JOB_KIND_PRECHECK), bed, run, "", options)

    def conformance(
        self, bed: str | None, *, run: RunReference | None = None, **options: Unpack[BookingOptions]
    ) -> Job:
        """For admins: test what the gateway's journal promises. It touches no device."""
        return self._start("bed_job", Order(kind=job_pb2.JOB_KIND_CONFORMANCE), bed, run, "", options)

    def observe(
        self,
        bed: str | None,
        *,
        run: RunReference | None = None,
        skipped_devices: Sequence[str] = (),
        **options: Unpack[BookingOptions],
    ) -> Job:
        """Read builds and addresses from the devices. `Client.bed` then shows them."""
        return self._start("bed_observe", Order(skipped_devices=skipped_devices), bed, run, "", options)

    def upgrade(
        self,
        bed: str | None,
        *,
        run: RunReference | None = None,
        change: str = "",
        image: Path | str | None = None,
        parameters: Mapping[str, str] | None = None,
        detach: bool = False,
        request_id: str = "",
        **options: Unpack[BookingOptions],
    ) -> Job:
        """Install `build`, at most once. It has succeeded only if that build is then observed.

        The file `image` is copied to the devices first, and is `$image` in the change's commands.
        """
        order = Order(change=change, parameters=parameters, image=self._upload_image(image))
        return self._start("bed_upgrade", order, bed, run, request_id, options, detach=detach)

    def change(
        self,
        bed: str | None,
        change: str,
        *,
        run: RunReference | None = None,
        parameters: Mapping[str, str] | None = None,
        image: Path | str | None = None,
        detach: bool = False,
        request_id: str = "",
        **options: Unpack[BookingOptions],
    ) -> Job:
        """Apply an approved class of change that installs no build, at most once."""
        order = Order(
            kind=job_pb2.JOB_KIND_CHANGE, change=change, parameters=parameters, image=self._upload_image(image)
        )
        return self._start("bed_upgrade", order, bed, run, request_id, options, detach=detach)

    def follow(self, job: JobReference) -> Generator[Job, None, None]:
        """Each change of the job, and of any job that replaces it, until it has ended or has frozen its bed."""
        job_id = _id(job)
        while job_id:
            with closing(Stream(self._connection, api.WatchJobRequest(job_id=job_id))) as stream:
                for update in stream:
                    stream.retry_for = timedelta.max
                    yield update.job
                    if update.job.frozen and update.job.HasField("doubt"):
                        return
            job_id = update.job.next_job_id

    def wait(self, job: JobReference) -> Job:
        """The last that `follow` gives."""
        for latest in self.follow(job):  # noqa: B007 (only the last is wanted)
            pass
        return latest

    def get(self, job: JobReference) -> Job:
        return self._connection.call(api.GetJobRequest(job_id=_id(job)), api.GetJobResponse).job

    def all(
        self, *, owner: str = "", bed: str = "", only_open: bool = False, only_unknown: bool = False, lease_id: str = ""
    ) -> Iterator[Job]:
        """Newest first, without their steps and cases. Under a shared lease, also those of its other users."""
        request = api.ListJobsRequest(owner=owner, bed=bed, open=only_open, unknown=only_unknown, lease_id=lease_id)
        for page in self._connection.pages(request, api.ListJobsResponse):
            yield from page.jobs

    def page(
        self, size: int, token: str = "", *, owner: str = "", bed: str = "", only_open: bool = False
    ) -> api.ListJobsResponse:
        """Part of `all`. Its `next_page_token`, if it has one, gives the next part."""
        request = api.ListJobsRequest(owner=owner, bed=bed, open=only_open, page_size=size, page_token=token)
        return self._connection.call(request, api.ListJobsResponse)

    def logs(self, job: JobReference) -> api.GetJobLogsResponse:
        whole = api.GetJobLogsResponse()
        for page in self.report(job):
            whole.log_tail = page.log_tail
            whole.cases.extend(api.CaseLog(case_id=c.case_id, log=c.log, sessions=c.sessions) for c in page.cases)
        return whole

    def report(self, job: JobReference, *, first_page: int = 0) -> Iterator[api.GetJobLogsResponse]:
        """The logs a page at a time, with each case's `entries`: its time, messages and properties."""
        request = api.GetJobLogsRequest(job_id=_id(job), page=first_page)
        while True:
            yield (page := self._connection.call(request, api.GetJobLogsResponse))
            request.page += 1
            if request.page >= page.page_count:
                return

    def output(self, job: JobReference, *, retry_for: timedelta | None = None) -> Iterator[bytes]:
        """The runner's whole output from its start, as it comes. Raises `Incomplete` after what there is of a part."""
        return job_files.read_output(self._connection, self._that_ran(job), retry_for)

    def files(self, job: JobReference) -> list[api.JobFile]:
        """What the job wrote under BEDKEEPER_OUT, once the hub has it. A file that was not copied has a `problem`."""
        return job_files.list_files(self._connection, self._that_ran(job))

    def page_of_files(
        self, job: JobReference, size: int, token: str = "", *, containing: str = "", case_logs: bool = True
    ) -> api.ListJobFilesResponse:
        """Part of `files`, or the reason that there are none now. It does not wait."""
        request = api.ListJobFilesRequest(
            job_id=_id(job), page_size=size, page_token=token, path_contains=containing, without_case_logs=not case_logs
        )
        return self._connection.call(request, api.ListJobFilesResponse)

    def read_file(self, job: JobReference, file: api.JobFile) -> Iterator[bytes]:
        """A listed file in pieces. If it is damaged, `Incomplete` is raised in place of the last piece."""
        return job_files.read_file(self._connection, _id(job), file)

    def download(self, job: JobReference, into: Path | str) -> list[api.JobFile]:
        """Save `files` in a folder. If any cannot be saved, the others are, and `Incomplete` is raised."""
        job_files.make_folder(Path(into))
        files = job_files.list_files(self._connection, job_id := self._that_ran(job))
        job_files.save_files(self._connection, job_id, files, Path(into))
        if missing := [each for each in files if each.problem]:
            error = Incomplete(
                f"Files not saved: {len(missing):,}. The first is {missing[0].path}. {missing[0].problem}"
            )
            error.files = files
            raise error
        return files

    def evidence(self, job: JobReference, digest: str) -> bytes:
        return self._connection.call(
            api.GetEvidenceRequest(job_id=_id(job), digest=digest), api.GetEvidenceResponse
        ).content

    @uninterruptible()
    def cancel(self, job: JobReference) -> Job:
        return self._connection.call(api.CancelJobRequest(job_id=_id(job)), api.CancelJobResponse).job

    def resume(self, job: JobReference) -> Job:
        """Have the gateway read again now."""
        return self._connection.call(api.ResumeJobRequest(job_id=_id(job)), api.ResumeJobResponse).job

    def retry(self, job: JobReference, *, request_id: str = "") -> Job:
        """A further attempt, if no earlier one can have run."""
        request = api.RetryJobRequest(job_id=_id(job), request_id=request_id)
        with uninterruptible():  # Only the answer says which job to cancel.
            again = self._connection.call(request, api.RetryJobResponse).job
        undo_if_cancelled(lambda: self.cancel(again))
        return again

    def dispose(self, job: JobReference, reason: str, *, force: bool = False, request_id: str = "") -> Job:
        """For admins: settle an unknown by hand."""
        request = api.DisposeJobRequest(job_id=_id(job), reason=reason, force=force, request_id=request_id)
        return self._connection.call(request, api.DisposeJobResponse).job

    def certify(self, job: JobReference) -> api.CertifyJobResponse:
        """For admins: publish the premises that this job is evidence for."""
        return self._connection.call(api.CertifyJobRequest(job_id=_id(job)), api.CertifyJobResponse)

    def prune(self, older_than: DurationLike) -> api.PruneJobsResponse:
        """For admins: delete old evidence, files and bundles."""
        return self._connection.call(api.PruneJobsRequest(older_than=duration_of(older_than)), api.PruneJobsResponse)

    def _upload(self, bundle: bytes) -> str:
        digest = hashlib.sha256(bundle).hexdigest()
        for offset in range(0, len(bundle), PART_BYTES):
            content = bundle[offset : offset + PART_BYTES]
            part = api.PutBundlePartRequest(digest=digest, size=len(bundle), offset=offset, content=content)
            if self._connection.call(part, api.PutBundlePartResponse, timeout=_UPLOAD_TIMEOUT).is_stored:
                break
        return digest

    def _upload_image(self, image: Path | str | None) -> job_pb2.Image | None:
        return None if image is None else upload_image(self._connection, Path(image))

    def _that_ran(self, job: JobReference) -> str:
        """The id of the job, or of the one that has replaced it, once its runner has started or never will."""
        with closing(self.follow(job)) as changes:
            for latest in changes:
                if latest.order.kind == job_pb2.JOB_KIND_RUN and any(each.task_id for each in latest.attempts):
                    break
        return latest.job_id

    def _start(
        self,
        workflow: str,
        order: Order,
        bed: str | None,
        run: RunReference | None,
        request_id: str,
        options: BookingOptions,
        *,
        detach: bool = False,
    ) -> Job:
        job, parameters = BedJob(acquire=acquire_of(bed, options), order=order), Parameters()
        job.detach = detach and run is None and job.acquire.HasField("wait")
        getattr(parameters, workflow).CopyFrom(job)
        predecessor = "" if run is None else run.run_id if isinstance(run, Booking) else self._leases.run_id_of(run)
        request = StartRunRequest(parameters=parameters, predecessor=predecessor, request_id=request_id)
        return start_run(self._connection, request, job.acquire, options.get("on_wait"), detach=job.detach).job


def _id(job: JobReference) -> str:
    return job if isinstance(job, str) else job.job_id
