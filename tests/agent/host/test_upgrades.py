"""Upgrades from a file, and changes that reboot, on real HAProxy behind real OpenSSH."""

import hashlib
import io
import json
import shutil
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper_gateway import changing
from bedkeeper_gateway.devices.images import Image, path_on_device
from tests.support.agent import running_agent
from tests.support.gateway import running_gateway
from tests.support.real_bed import NEW_HAPROXY, OLD_HAPROXY, running_real_bed
from tests.support.tools import output_of
from tests.support.waiting import wait_until

INSTALL = "dpkg-deb -x $image /tmp/new && install /tmp/new/usr/sbin/haproxy /usr/sbin/ && echo once >> /etc/installs"
CHANGES = {
    "install-build": {"devices": ["lb0"], "commands": [INSTALL, "/usr/sbin/reboot; sleep 60"], "reboot_wait": "2m"},
    "install-hastily": {"devices": ["lb0"], "commands": [INSTALL, "/usr/sbin/reboot"], "reboot_wait": "1s"},
    "banner": {"devices": ["lb0"], "commands": ["echo $text > /etc/banner"], "parameters": {"text": r"[\w ]+"}},
}
PROBES = {"build": {"command": "/usr/sbin/haproxy -v", "pattern": r"HAProxy version (\S+)"}}
RUNNER = {"env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "bedkeeper.pytest_plugin"}}


def build_of(package):
    return output_of("dpkg-deb", "-f", package, "Version").strip()


@pytest.fixture(scope="module")
def real():
    with running_real_bed("lb0") as bed:
        yield bed


@pytest.fixture
def lb(real):
    real["lb0"].reboot_takes = 0
    real["lb0"].power_on()
    real["lb0"].run(": > /etc/installs")
    return real["lb0"]


@pytest.fixture(scope="module")
def agent(shared_agent_lab, real):
    bed = {"name": "edge", "agent": "rack-7", "devices": [real["lb0"].entry(probes=PROBES)]}
    manifest = {"schema": "test-bed-manifest@1", "beds": [bed | {"changes": CHANGES, "runner": RUNNER}]}
    with shared_agent_lab.admin.client() as admin, running_agent(shared_agent_lab, "rack-7") as agent:
        admin.documents.put("beds", json.dumps(manifest).encode())
        assert agent.command("secret", "lab-key", input=real.key.read_text()).returncode == 0
        assert admin.connect_bed("edge").connected
        yield agent


@pytest.fixture
def client(lab, agent):
    with lab.admin.client(retry_for="1m") as admin:
        yield admin


def left_on(lb):
    return lb.run("ls /var/tmp | grep '^bedkeeper-[0-9a-f]\\{12\\}-' || true").split()


def test_an_upgrade_from_a_file_outlasts_its_reboot_and_the_death_of_all_that_asked_for_it(
    lab, agent, client, lb, tmp_path
):
    image = shutil.copy(NEW_HAPROXY, tmp_path / "it's $(reboot); new.deb")
    lb.reboot_takes = 3600
    with lab.admin.running("upgrade", "edge", "--build", build_of(NEW_HAPROXY), "--image", image) as command:
        wait_until(lambda: not lb.is_on, "the reboot")
        command.kill()
    [job] = client.jobs.all(bed="edge", only_open=True)
    agent.kill()
    lab.kill("dispatch")
    agent.start()
    wait_until(lambda: "lb0 has gone down" in client.jobs.get(job).log_tail, "the wait", interval=0.2)
    with lab.bob.client() as bob, pytest.raises(errors.LeaseUnavailable):
        bob.book("edge")
    lb.power_on()

    job = client.jobs.wait(job)
    assert job.succeeded, job.reason
    assert ("lb0 computed its SHA-256" in job.log_tail, "it_s___reboot___new.deb" in job.log_tail) == (True, True)
    assert (lb.run("cat /etc/installs"), len(job.attempts), left_on(lb)) == ("once\n", 1, [])
    assert build_of(NEW_HAPROXY) in lb.run("/proc/$(pidof -s haproxy)/exe -v")
    assert [*agent.state.rglob("image"), *agent.state.rglob("uploads/*")] == []


def test_a_detached_job_installs_its_image_before_its_tests(lab, client, lb, tmp_path):
    is_new = build_of(NEW_HAPROXY) in lb.run("haproxy -v")
    build = build_of(image := OLD_HAPROXY if is_new else NEW_HAPROXY)
    (suite := tmp_path / "test_it.py").write_text(f"def test_it(bed): assert bed.build.builds == [{build!r}]")
    with pytest.raises(errors.InvalidArgument, match="--allow-upgrade"):
        client.jobs.submit(suite, build=build, image=image)
    flags = ("--build", build, "--allow-upgrade", "--image", image, "--detach", "--wait", "1m")
    job = client.jobs.wait(lab.admin.json("job", "submit", suite, *flags)["job_id"])
    assert (job.succeeded, job.order.kind, lb.run("cat /etc/installs")) == (True, api.JOB_KIND_RUN, "once\n"), job


def test_a_change_installs_nothing_and_takes_only_what_was_approved(lab, client, lb):
    done = lab.admin.json("change", "edge", "banner", "--param", "text=under test")
    assert (done["succeeded"], lb.run("cat /etc/banner")) == (True, "under test\n")
    booking = client.book("edge")
    assert client.facts("edge").facts.devices[0].build_doubt == ""
    for change, given, words in [
        ("banner", {"parameters": {"text": "a; reboot"}}, "must be plain words"),
        ("banner", {"parameters": {"text": "a"}, "image": OLD_HAPROXY}, "takes no image"),
        ("install-hastily", {}, "Give one with --image"),
        ("install-build", {}, "Use `bedkeeper upgrade`"),
    ]:
        job = client.jobs.wait(client.jobs.change(None, change, run=booking, **given))
        assert (words in job.reason, job.succeeded) == (True, False), job.reason
    with lab.bob.client() as bob, pytest.raises(errors.NotAvailableToYou):
        bob.jobs.change("edge", "banner", parameters={"text": "a"})


def test_each_failure_of_an_upgrade_is_reported_as_what_it_is(lab, client, lb, tmp_path):
    # The forced thaw after each test leaves the bed "not checked".
    assert client.connect_bed("edge").connected
    booking = client.book("edge")

    def upgrade(image, **more):
        job = client.jobs.wait(client.jobs.upgrade(None, run=booking, build="3.0", image=image, **more))
        assert (job.outcome, job.succeeded, job.frozen) == (api.OUTCOME_ACCEPTED, False, False), job.reason
        return job.reason

    # Of several parts.
    (corrupt := tmp_path / "corrupt.deb").write_bytes(b"no package" * 500_000)
    reason = upgrade(corrupt)
    assert ("its installer rejected it" in reason, "not a Debian format archive" in reason) == (True, True), reason
    [on_hub] = lab.state.rglob(hashlib.sha256(corrupt.read_bytes()).hexdigest())
    on_hub.write_bytes(b"No package" * 500_000)
    assert "damaged on its way to the lab host" in upgrade(corrupt)
    assert (lb.run("cat /etc/installs"), left_on(lb)) == ("", [])

    assert "reported success, and lb0 carries 2.6" in upgrade(OLD_HAPROXY)
    lb.reboot_takes = 3600
    assert "lb0 went down, and did not come back within 1 s" in upgrade(OLD_HAPROXY, change="install-hastily")
    assert client.facts("edge").facts.devices[0].build_doubt

    def health():
        return lab.admin.json("bed", "show", "edge")["health"]["state"]

    # With no admin.
    client.release(booking)
    wait_until(lambda: health() == "unhealthy", "the check", interval=0.5)
    with lab.bob.client() as bob, pytest.raises(errors.Refused, match="unhealthy"):
        bob.book("edge")
    lb.power_on()
    wait_until(lambda: health() == "healthy", "the bed's return", interval=0.5)
    assert client.facts("edge").facts.devices[0].build_doubt == ""


def test_a_gateway_that_runs_alone_installs_an_image_and_waits_although_its_jobs_may_not_reboot(lb):
    config = f"""
        [[devices]]
        name = "real"
        type = "load-balancer"
        platform = "linux"
        [devices.ssh]
        host = "127.0.0.1"
        port = {lb.port}
        username = "admin"
        password = "{lb.password}"
        host_key = "{lb.host_key}"
        [changes.flash]
        devices = ["real"]
        commands = ["cat $image >> /etc/installs", "/usr/sbin/reboot"]
        reboot_wait = "2m"
    """
    digest, boots = hashlib.sha256(b"new").hexdigest(), lb.log.count("Booted")
    with running_gateway(config) as gateway:
        caller = gateway.caller().take_lease()
        caller.leased("image_upload", image_sha256=digest, offset=0, part_b64="bmV3")
        caller.leased("lease_release")
        assert not gateway.layout.uploads.exists()
        caller.take_lease().leased("image_upload", image_sha256=digest, offset=0, part_b64="bmV3")
        receipt = caller.leased("change_apply", change="flash", image_sha256=digest, image_name="../a reboot.bin")
        assert caller.results(receipt)["rc"] == changing.APPLIED
    assert (lb.log.count("Booted"), lb.run("cat /etc/installs")) == (boots + 1, "new")


async def applied(lb, commands, *, platform="linux", folder=None, wait=None):
    """The exit code and the problem, with no hub."""
    login = {"host": "127.0.0.1", "port": lb.port, "username": "admin", "password": lb.password, "platform": platform}
    login["host_key"], content, problems = lb.host_key, b"x" * 2**21, [""]
    digest = hashlib.sha256(content).hexdigest()
    image = folder and Image(io.BytesIO(content), digest, len(content), path_on_device(folder, digest, "a.bin"), False)
    code = await changing.apply({"lb0": login}, commands, image, wait and timedelta(seconds=wait), problems.append)
    return code, problems[-1]


async def test_no_command_runs_unless_the_device_has_the_whole_image(lb, capsys):
    mark = ["echo once >> /etc/installs"]
    lb.run("mkdir /run/small /run/flash; mount -t tmpfs -o size=1m small /run/small")
    assert "The disk of lb0 is too full" in (await applied(lb, mark, folder="/run/small"))[1]
    # A disk that gives back other bytes than it was given.
    lb.run("cd /usr/local/bin; echo '(cat; echo) | /usr/bin/sha256sum' > sha256sum; chmod +x sha256sum")
    assert "damaged on its way to lb0" in (await applied(lb, mark, folder="/run/flash"))[1]
    assert lb.run("rm /usr/local/bin/sha256sum; cat /etc/installs; find /run/small /run/flash -type f") == ""

    assert await applied(lb, mark, folder="/run/flash", platform="") == (changing.APPLIED, "")
    assert "read back from lb0" in capsys.readouterr().out
    lb.run("echo >> $(ls /run/flash/*a.bin)")
    assert "already, with another SHA-256" in (await applied(lb, mark, folder="/run/flash", platform=""))[1]
    assert lb.run("cat /etc/installs") == "once\n"


async def test_a_device_is_back_only_once_it_has_rebooted_and_has_its_own_key(lb):
    later = ["(sleep 2; /usr/sbin/reboot) >/dev/null 2>&1 &"]
    for platform, lb.reboot_takes in (("linux", 0), ("", 3)):
        boots = lb.log.count("Booted")
        assert await applied(lb, later, platform=platform, wait=120) == (changing.APPLIED, "")
        assert lb.log.count("Booted") == boots + 1
    code, problem = await applied(lb, ["true"], wait=0.1)
    assert (code, "was not seen to reboot" in problem) == (changing.UNANSWERED, True)

    lb.reboot_takes, key = 0, "/etc/ssh/host-key"
    rekey = [f"mv {key} /etc/old-key", f"ssh-keygen -q -t ed25519 -N '' -f {key}", "/usr/sbin/reboot"]
    code, problem = await applied(lb, rekey, wait=120)
    lb.run(f"mv /etc/old-key {key}")
    assert (code, "came back from its reboot with a new host key" in problem) == (changing.NOT_BACK, True)
