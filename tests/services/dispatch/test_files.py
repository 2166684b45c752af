"""A job's files and its whole output, from a real gateway to a folder of the user's."""

import base64
import json
import os
import random
import threading
from contextlib import closing

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as api
from bedkeeper.resources import job_files
from bedkeeper.transport.streams import Stream
from bedkeeper_dispatch.files.folder import JobFolder, size_of
from tests.support.gateway import WAITING, processes_of
from tests.support.jobs import outcome
from tests.support.lab import paused
from tests.support.waiting import wait_until

CAPTURE = random.Random(1).randbytes(3_000_000)
WRITES = """
import os, pathlib, random
OUT = pathlib.Path(os.environ["BEDKEEPER_OUT"])
(OUT / "capture.pcap").write_bytes(random.Random(1).randbytes(3_000_000))
"""
PASSES = {"test_it.py": WRITES + "def test_it(): pass"}
WAITS = {"test_it.py": WRITES + WAITING["test_it.py"]}
ODD_NAMES = [b"deep/er/empty", b"caf\xe9", "名前 *".encode(), b"new\nline", b"-rf", b"..\\up", b"..."]


def folder_of(rig, job):
    return JobFolder(rig.lab.state / "job-files", job.job_id)


def out_of(rig, job):
    return rig.gateway.layout.task(job.attempts[-1].task_id).report.parent


def test_a_failed_jobs_files_come_back_to_its_readers_alone_until_they_are_pruned(rig, tmp_path):
    (tmp_path / "test_it.py").write_text(f"""{WRITES}
def test_it():
    (OUT / "deep/er").mkdir(parents=True)
    for name in {ODD_NAMES}:
        (OUT / os.fsdecode(name)).write_bytes(name * (b"empty" not in name))
    (OUT / "link").symlink_to("/etc/passwd")
    os.mkfifo(OUT / "fifo")
    assert False
""")
    into = tmp_path / "new" / "folder"
    done = rig.lab.alice("job", "submit", tmp_path / "test_it.py", "rig", "--files", into)
    job = next(rig.alice.jobs.all())
    assert (done.returncode, (into / "capture.pcap").read_bytes() == CAPTURE) == (7, True), done.stderr
    assert [(into / os.fsdecode(name)).read_bytes() for name in ODD_NAMES] == [b"", *ODD_NAMES[1:]]
    assert "Not copied: link. It is a symbolic link" in done.stderr
    assert "Not copied: fifo. It is not a regular file" in done.stderr
    assert not {"link", "fifo"} & {each.name for each in into.iterdir()}
    listed = rig.lab.admin("job", "files", job.job_id)
    assert (listed.returncode, "3,000,000" in listed.stdout, "new\\nline" in listed.stdout) == (8, True, True)
    for_scripts = json.loads(rig.lab.alice("job", "files", job.job_id, "--json").stdout)["files"]
    assert set(ODD_NAMES) <= {base64.b64decode(each["raw_path"]) or each["path"].encode() for each in for_scripts}
    wait_until(lambda: not (out_of(rig, job) / "capture.pcap").exists(), "the lab host's copy to go")

    with rig.lab.bob.client() as bob:
        with pytest.raises(errors.NotAvailableToYou):
            bob._connection.call(api.ListJobFilesRequest(job_id=job.job_id), api.ListJobFilesResponse)
        for request in (api.ReadJobFilesRequest, api.ReadJobOutputRequest):
            with pytest.raises(errors.NotAvailableToYou):
                list(Stream(bob._connection, request(job_id=job.job_id)))

    folder = folder_of(rig, job)
    with folder.contents.open("r+b") as stored:
        stored.seek(1_000_000)
        stored.write(b"rot")
    with pytest.raises(errors.Incomplete) as raised:
        rig.alice.jobs.download(job, tmp_path / "again")
    assert "digest" in next(each.problem for each in raised.value.files if each.path == "capture.pcap")
    assert not (tmp_path / "again/capture.pcap").exists()

    old = "UPDATE dispatch.copies SET changed_at = now() - interval '9 days' WHERE job_id::text = $1"
    wait_until(lambda: rig.sql(f"{old} AND state = 'stored' RETURNING 1", job.job_id))
    forgotten, young = (JobFolder(folder.of_job.parents[1], f"{n}{job.job_id[1:-4]}0000") for n in "ab")
    for each in (forgotten, young):
        each.create()
    os.utime(forgotten.of_job, (0, 0))
    assert rig.admin.jobs.prune("10d").job_folders_deleted == 1
    assert rig.admin.jobs.prune("8d").job_folders_deleted == 1
    assert [each.path.exists() for each in (folder, forgotten, young)] == [False, False, True]
    with pytest.raises(errors.Incomplete, match="pruned"):
        rig.alice.jobs.files(job)


@pytest.mark.parametrize("ending", ["cancelled", "unknown"])
def test_the_files_of_a_job_that_was_cut_short_come_back(rig, tmp_path, ending):
    job, task = rig.submit(WAITS), rig.gateway.waiting_task()
    if ending == "cancelled":
        rig.alice.jobs.cancel(job)
    else:
        processes_of(task)[0].parent().kill()
    assert outcome(rig.alice.jobs.wait(job)) == ending
    rig.alice.jobs.download(job, tmp_path)
    assert (tmp_path / "capture.pcap").read_bytes() == CAPTURE


def test_a_copy_holds_up_nobody_and_survives_a_cut_a_crash_and_damage(rig, tmp_path):
    offsets, may_go_on = [], threading.Event()

    def meddle(asked, chunks):
        if asked["part"] != "contents":
            yield from chunks
            return
        offsets.append(int(asked["offset"]))
        whole = b"".join(chunks)
        if len(offsets) == 1:
            yield b"damaged" + whole[7:1_200_000]
            raise ConnectionResetError
        may_go_on.wait()
        yield whole

    rig.proxy.meddle_download = meddle
    try:
        job = rig.run(PASSES)
        wait_until(lambda: len(offsets) == 2)
        assert (job.succeeded, rig.bed_is(), rig.run().succeeded) == (True, "free", True)
        rig.lab.kill("dispatch")
    finally:
        may_go_on.set()
    on_disk = offsets[1]
    rig.alice.jobs.download(job, tmp_path)
    assert (tmp_path / "capture.pcap").read_bytes() == CAPTURE
    assert (on_disk > 0, offsets.count(on_disk), size_of(folder_of(rig, job).contents) > len(CAPTURE)) == (
        True,
        2,
        True,
    )


def test_a_copy_that_keeps_failing_is_said_and_finishes_later_and_a_download_resumes(rig):
    def cut(asked, chunks):
        if asked["part"] == "contents":
            raise ConnectionResetError
        yield from chunks

    rig.proxy.meddle_download = cut
    job, usual = rig.run(PASSES), rig.lab.service("dispatch")
    with (
        rig.lab.replica("dispatch", BEDKEEPER_JOB_PATIENCE="1s") as (address, _),
        paused(usual),
        rig.lab.alice.client(endpoints={"dispatch": address}) as alice,
    ):
        with pytest.raises(errors.Incomplete, match=r"not copied yet\. The connection to the gateway failed"):
            alice.jobs.files(job)
        rig.gateway.kill()
        rig.gateway.start()
        rig.reset()
        files = wait_until(lambda: alice.jobs.files(job), ignoring=errors.Incomplete)

    capture = next(each for each in files if each.path == "capture.pcap")
    with closing(job_files._Contents(rig.alice._connection, job.job_id)) as contents:
        first = next(pieces := contents.read(capture.offset, capture.size))
        rig.lab.kill("dispatch")
        assert b"".join([first, *pieces]) == CAPTURE


def test_a_file_that_never_matches_its_digest_is_named_and_stays_on_the_lab_host(rig, tmp_path):
    def meddle(_, chunks):
        yield b"".join(chunks).replace(CAPTURE[:20], bytes(20))

    rig.proxy.meddle_download = meddle
    (tmp_path / "test_it.py").write_text(PASSES["test_it.py"])
    done = rig.lab.alice("job", "submit", tmp_path / "test_it.py", "rig", "--files", tmp_path / "out")
    assert (done.returncode, "capture.pcap (3,000,000 bytes). It did not match" in done.stderr) == (8, True)
    assert [(tmp_path / "out" / name).exists() for name in ("capture.pcap", "report.xml")] == [False, True]
    assert (out_of(rig, next(rig.alice.jobs.all())) / "capture.pcap").read_bytes() == CAPTURE


def test_the_whole_output_is_followed_live_with_a_split_secret_masked(rig):
    test = """
import json, os, time
def test_it():
    password = json.load(open(os.environ["BEDKEEPER_LOGINS"]))["lb0"]["password"]
    print("".join(f"line {n}\\n" for n in range(20_000)) + "half:" + password[:4], end="")
    open("../waiting", "w").write(password)
    while not os.path.exists("../go"):
        time.sleep(0.02)
    print(password[4:] + ":end")
    os.system("echo from a script >/dev/stderr")
"""
    job = rig.submit({"test_it.py": test}, arguments=["-s"])
    password = (rig.gateway.waiting_task().work / "waiting").read_text()
    seen = b""
    with closing(rig.alice.jobs.output(job)) as chunks:
        while b"half:" not in seen:
            seen += next(chunks)
        assert seen.endswith(b"half:")
        rig.gateway.let_go()
        seen += b"".join(chunks)
    lines = "".join(f"line {n}\n" for n in range(20_000))
    assert f"{lines}half:{'*' * len(password)}:end\nfrom a script\n" in seen.decode()
    rig.ended(job)
    assert rig.lab.alice.ok("job", "logs", job.job_id, "--follow") == seen.decode()


def test_a_large_bundle_goes_in_parts_and_a_definition_from_before_works_without_files(rig):
    bundle = {"blob": CAPTURE, "test_it.py": "import os\ndef test_it(): assert os.path.getsize('blob') == 3_000_000"}
    assert (rig.run(bundle).succeeded, rig.heard.count("bundle_upload")) == (True, 3)

    rig.reset()
    rig.define(downloads=False, upload=None)
    job = rig.run(bundle)
    assert (job.succeeded, rig.heard.count("bundle_upload")) == (True, 0)
    listed, followed = (rig.lab.alice("job", *words, job.job_id) for words in (["files"], ["logs", "--follow"]))
    assert (listed.returncode, "downloads: true" in listed.stderr) == (8, True)
    assert (followed.returncode, "1 passed" in followed.stdout, "Only the end" in followed.stderr) == (8, True, True)
