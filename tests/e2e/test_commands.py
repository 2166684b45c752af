"""The `bedkeeper` command, against a real lab."""

import json
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from bedkeeper_common.ports import Ports
from tests.support.booking import LAB, SAMPLES, bed, manifest_of
from tests.support.lab import Shell
from tests.support.leasing import changes_held_up, pass_time
from tests.support.waiting import wait_until


def expiry(answer):
    return datetime.fromisoformat(answer["expires_at"])


def test_the_main_job_as_a_script_sees_it(alice):
    found = alice.json("search", "--need", "Load Balancer=1", "--build", "Edge_10_6_2", "--label", "site=north")
    assert [(row["bed"], row["availability"], row["build"]["source"]) for row in found["beds"]] == [
        ("bed-b", "free_in_records", "declared"),
        ("bed-a", "free_in_records", "declared"),
    ]
    with alice.client() as lab:
        lab.release(lab.book("bed-b"))  # So that bed-a has been idle longest.
    booked = alice.json("book", "--build", "Edge_10_6_2", "--for", "1h30m", "--addresses", "4")
    assert (booked["bed"], booked["addresses"]) == ("bed-a", [f"192.0.2.{n}" for n in range(13, 17)])
    assert expiry(booked) - datetime.fromisoformat(booked["granted_at"]) == timedelta(minutes=90)
    facts = alice.json("facts", "BED-A")
    assert (facts["listeners"][0]["address"], facts["blind"][0]["address"]) == ("192.0.2.10", "192.0.2.74")
    assert expiry(alice.json("extend", "bed-a", "--for", "1.5h")) - expiry(booked) == timedelta(minutes=90)
    [listed] = alice.json("lease", "list")["leases"]
    assert (listed["lease_id"], listed["keys"]) == (booked["lease_id"], booked["keys"])
    assert alice.json("run", "show", "bed-a")["run_id"] == booked["run_id"]
    assert alice.json("run", "replay", booked["run_id"])["identical"]
    assert alice.json("release", booked["lease_id"])["ending"]["cause"] == "released"
    assert [event["kind"] for event in alice.json("lease", "history", "bed-a", "--limit", "2")["events"]] == [
        "ended",
        "extended",
    ]


def test_a_busy_bed_has_its_own_exit_code_and_says_when_it_is_free(alice, bob):
    booked = alice.json("book", "bed-c")
    refused = bob("book", "bed-c", "--json")
    error = json.loads(refused.stdout)["error"]
    assert (refused.returncode, error["reason"], error["metadata"]["holder"]) == (3, "LEASE_UNAVAILABLE", "alice")
    assert datetime.fromisoformat(error["metadata"]["free_at"]) == expiry(booked) > datetime.now(UTC)


def test_a_repeated_request_id_gives_the_same_booking_and_never_an_ended_one(alice):
    first = alice.json("book", "--request-id", "nightly-7")
    assert alice.json("book", "--request-id", "nightly-7")["lease_id"] == first["lease_id"]
    alice.ok("release", first["lease_id"])
    assert alice("book", "--request-id", "nightly-7").returncode == 6


def test_people_get_tables_with_each_qualifier_once_and_their_text_as_text(alice, bob):
    alice.ok("book", "bed-c", "--note", "[red]soak[/red] \x1b[2J")
    listing = bob.ok("bed", "list")
    assert listing.count("local use not excluded") == listing.count("declared, not verified") == 1
    assert "held by alice until" in listing
    assert "(in 2 h)" in listing
    shown = bob.ok("bed", "show", "bed-c") + bob.ok("lease", "list")
    assert shown.count("[red]soak[/red] \\x1b[2J") == 2
    assert "\x1b" not in shown + listing
    assert "bedkeeper release bed-c" in alice.ok("bed", "show", "bed-c")


def test_transfer_and_forced_release(lab, alice, bob):
    booked = alice.json("book", "bed-c")
    moved = alice.json("lease", "transfer", "bed-c", "--to", "Bob")
    assert (moved["lease_id"], moved["expires_at"]) == (booked["lease_id"], booked["expires_at"])
    assert "NOT_AVAILABLE_TO_YOU" in alice("lease", "release", "bed-c", "--force", "--reason", "mine").stderr
    lab.admin.ok("lease", "release", "bed-c", "--force", "--reason", "rack is moving")
    assert "forced out by admin (rack is moving)" in bob.ok("run", "show", booked["run_id"])
    assert "equal" in lab.admin.ok("lease", "audit")


def test_a_bed_s_name_is_refused_where_it_could_mean_two_leases(alice):
    ids = [alice.json("book", "bed-a", "--need", kind)["lease_id"] for kind in ("client", "server")]
    refused = alice("release", "bed-a")
    assert all(lease_id in refused.stderr for lease_id in ids)
    assert len(alice.json("lease", "list", "--mine")["leases"]) == 2


def test_locks_are_booked_and_released_by_name(alice, bob):
    assert alice.json("lease", "lock", "MATLAB")["keys"] == ["lock/matlab"]
    assert bob("lease", "lock", "matlab").returncode == 3
    assert "has ended" in alice.ok("release", "lock/matlab")


def test_users_and_their_tokens(lab):
    carol = Shell(lab.admin.env | {"BEDKEEPER_TOKEN": lab.admin.ok("user", "add", "carol", "--assign", "jobs")})
    assert carol.json("whoami")["features"] == ["jobs"]
    assert carol.json("bed", "list")["beds"] == []
    lab.admin.ok("user", "set", "carol", "--assign", "beds, maintenance")
    wait_until(lambda: carol.json("bed", "list")["beds"])
    second = lab.admin.json("user", "token", "carol")
    assert "beds, maintenance" in lab.admin.ok("user", "list")
    lab.admin.ok("user", "revoke", carol.json("user", "tokens")["tokens"][0]["token_id"])
    wait_until(lambda: "revoked" in carol("bed", "list").stderr)
    assert Shell(carol.env | {"BEDKEEPER_TOKEN": second["token"]}).json("whoami")["name"] == "carol"


def test_documents(lab, alice, tmp_path):
    admin = lab.admin
    assert admin.ok("doc", "get", "doc:beds") == LAB.decode()
    before = admin.json("doc", "history", "beds")
    imported = admin.ok("doc", "put", "beds", SAMPLES / "gateway-export.json", "--bed", "bed-e", "--dry-run")
    assert "+ device routerA: router" in imported
    alice.ok("book", "bed-d")
    (tmp_path / "less.json").write_bytes(manifest_of(bed("bed-a")))
    [warning] = admin.json("doc", "put", "beds", tmp_path / "less.json", "--dry-run")["warnings"]
    assert "bed/bed-d/lb0 is held, frozen or pinned, and this manifest lacks it" in warning["message"]
    (tmp_path / "bad.json").write_bytes(manifest_of(*(bed(f"a/{n}") for n in range(200))))
    refused = admin("doc", "put", "beds", tmp_path / "bad.json")
    assert (refused.returncode, refused.stderr.count("holds a '/'")) == (1, 200)
    assert admin.json("doc", "history", "beds") == before


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["book", "--for", "2"], 2, "has no unit"),
        (["book", "--for", "2hh"], 2, "not a duration"),
        (["book", "--for", "0s"], 2, "longer than zero"),
        (["book", "--for", "9h"], 1, "at most 8 h"),
        (["book", "bed-x"], 1, "no bed 'bed-x'"),
        (["book", ""], 2, "name is empty"),
        (["book", "--build", ""], 2, "--build is empty"),
        (["book", "--need", "client=two"], 2, "not a count"),
        (["book", "--addresses", "99999999999"], 2, "count of addresses"),
        (["book", "--label", "north"], 2, "KEY=VALUE"),
        (["book", "--note", "\udcff"], 2, "not UTF-8"),
        (["book", "--bulid", "R1"], 2, "--build"),
        (["release", "bed-a"], 1, "You hold no lease"),
        (["doc", "put", "beds", "missing.yaml"], 2, "missing.yaml"),
    ],
)
def test_a_mistake_names_its_cause_and_changes_nothing(alice, arguments, code, words):
    done = alice(*arguments, "--json")
    assert (done.returncode, done.stderr) == (code, "")
    assert words in json.loads(done.stdout)["error"]["message"]
    with alice.client() as lab:
        assert not list(lab.leases.live())


def test_an_unreachable_server_and_a_missing_token_are_named(alice):
    with Ports() as ports:
        address = f"127.0.0.1:{ports.any()}"
        done = Shell(alice.env | {"BEDKEEPER_ADDRESS": address})("book")
    assert (done.returncode, f"No answer from the lab at {address}" in done.stderr) == (4, True)
    assert "Set BEDKEEPER_TOKEN" in Shell({})("book").stderr
    assert "HOST:PORT" in Shell(alice.env | {"BEDKEEPER_ADDRESS": "http://lab/"})("book").stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_an_interrupted_booking_leaves_nothing_held(alice, sql, stop):
    async with changes_held_up(sql) as until_waiting:
        booking = alice.start("book", "bed-a")
        await until_waiting(1)
        booking.send_signal(stop)
    output, _ = booking.communicate()
    assert (booking.returncode, output.strip()) == (128 + stop, "")
    assert alice.json("lease", "list")["leases"] == []


@pytest.mark.parametrize("module", ["bedkeeper", "bedkeeper_launcher"])
def test_help_does_not_import_grpc(module):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", module, "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("Commands:" in done.stdout, "typer" in imported, "grpc" in imported) == (True, True, False)


async def test_the_usage_report_counts_leases_from_before_its_period_up_to_their_end(lab, sql):
    with lab.user("una").client() as client:
        client.book("bed-c", duration="8h")
        client.book("bed-d", duration="3h")
        await pass_time(sql, timedelta(hours=4))
        released = client.release(client.book("bed-b"))
    found = lab.admin.json("report", "usage", "--since", "2h")
    shares = {row["name"]: row["utilisation"] for row in found["beds"] + found["users"]}
    expired_after = await sql.fetchval(
        "SELECT max(ended_at) FROM leases.leases WHERE holder = 'una' AND label = 'bed-d'"
    )
    share_of_d = (expired_after - datetime.fromisoformat(found["since"])) / timedelta(hours=2)
    share_of_b = (released.ending.ended_at.ToDatetime() - released.granted_at.ToDatetime()) / timedelta(hours=2)
    assert (shares["bed-a"], shares["bed-c"]) == (0, 1)
    assert shares["una"] == pytest.approx(1 + share_of_d + share_of_b, abs=0.001)
    assert '"bed-c","bed",7200.0,0.0,1.0,1,0,0.0,0.0' in lab.admin.ok("report", "usage", "--since", "2h", "--csv")
    assert "100.0%" in lab.admin.ok("report", "usage", "--since", "2h")
