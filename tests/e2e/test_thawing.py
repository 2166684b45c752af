"""A thaw lifts only its own bed's marks, and the command says what still holds the bed."""

import json
import re

import pytest

from tests.support.booking import LAB, bed, device, manifest_of
from tests.support.lab import run
from tests.support.leasing import HOUR, pass_time

SHARING = manifest_of(bed("a", uses=["scope"]), bed("b", uses=["scope"]), shared=[device("scope", "scope")])


@pytest.fixture
def admin(lab):
    lab.admin.ok("doc", "put", "beds", "-", input=SHARING.decode())
    yield lab.admin
    lab.release_everything()
    lab.admin.ok("doc", "put", "beds", "-", input=LAB.decode())


def thaw(shell, name, *options):
    done = shell("bed", "thaw", name, "--reason", "mended", *options)
    assert done.returncode == (3 if "still holds" in done.stdout else 0), done.stderr
    return done.stdout


async def test_thawing_a_bed_leaves_the_freeze_of_a_bed_that_it_shares_a_device_with(admin, mia, sql):
    admin.ok("bed", "freeze", "a", "--reason", "burnt fuse")
    mia.ok("book", "b", "--maintenance")
    await pass_time(sql, 3 * HOUR)

    for words in ("Something was lifted, but this still holds a:", "Nothing was lifted, and this still holds a:"):
        answer = thaw(admin, "a", "--force")
        assert (answer.splitlines()[0], "burnt fuse" in answer) == (words, False)
        assert "Frozen by mia, on shared/scope with b, at" in answer
        assert "Next: b has a device that this bed shares; `bedkeeper bed show b`" in answer
    assert "half wired" in admin("book", "b").stderr
    assert thaw(mia, "b") == "Thawed b. It is free.\n"


def test_a_freeze_of_a_shared_device_alone_does_not_go_with_a_bed_s_own(admin):
    with admin.client() as lab:
        lab.leases.freeze(["shared/scope"], "it may be live")
    admin.ok("bed", "freeze", "a", "--reason", "burnt fuse")
    done = admin("bed", "thaw", "a", "--reason", "mended", "--json")
    answer = json.loads(done.stdout)
    assert done.returncode == 3
    assert (answer["thawed_keys"], len(answer["still"])) == (["bed/a/lb0"], 1)
    assert "it may be live" in answer["still"][0]
    assert thaw(admin, "shared/scope") == "Thawed shared/scope.\n"
    assert "Nothing is frozen" in admin("bed", "thaw", "shared/scope", "--reason", "again").stderr


async def test_a_maintainer_hears_of_the_admin_s_freeze_that_remains(admin, mia, sql):
    mia.ok("book", "a", "--maintenance")
    admin.ok("bed", "freeze", "a", "--reason", "burnt fuse")
    await pass_time(sql, 3 * HOUR)
    answer = thaw(mia, "a")
    assert ("Thawed" in answer, "half wired" in answer, "burnt fuse" in answer) == (False, False, True)
    assert "Next: ask an admin to check the bed, then `bedkeeper bed thaw a --reason TEXT`" in answer


def test_a_bed_that_the_manifest_has_dropped_can_be_released_and_thawed(admin):
    admin.ok("book", "a")
    admin.ok("bed", "freeze", "a", "--reason", "burnt fuse")
    assert "bed/a/lb0 is held, frozen" in admin("doc", "put", "beds", "-", input=manifest_of(bed("b")).decode()).stderr
    assert "Next: ask an admin to thaw it" in admin.ok("release", "a")
    assert thaw(admin, "a") == "Thawed a.\n"
    assert "NOT_FOUND" in admin("bed", "thaw", "a", "--reason", "again").stderr


def test_the_commands_close_a_lab_and_reopen_it_bed_by_bed(lab, admin, alice):
    assert run("bedkeeperd", "close", "--database-url", lab.database_url).returncode == 0
    try:
        assert alice("book", "a").returncode == 3
        assert "`bedkeeper lab reopen a --reason TEXT`" in thaw(admin, "a")
        assert alice("lab", "reopen", "--reason", "I need it").returncode == 1
        assert "NOT_FOUND" in admin("lab", "reopen", "a", "c", "--reason", "checked").stderr
        assert alice.json("lab", "status")["reopened_beds"] == []
        assert "Reopened: a." in admin.ok("lab", "reopen", "a", "--reason", "checked")
        assert (alice("book", "b", "--need", "load-balancer").returncode, alice("book", "a").returncode) == (3, 0)
    finally:
        assert admin.ok("lab", "reopen", "--reason", "all checked") == "The lab is open.\n"


def test_an_admin_sees_the_leases_that_reopening_brings_back_to_life(lab, admin, alice):
    admin.ok("user", "set", "admin", "--acts-for", "alice")
    lease = admin.json("--as", "alice", "book", "a")["lease_id"]
    assert run("bedkeeperd", "close", "--database-url", lab.database_url).returncode == 0
    try:
        assert alice("lease", "checkpoint", lease).returncode == 6
        assert re.search(f"{lease} .* alice via admin", admin.ok("lab", "status"))
        assert [each["holder"] for each in admin.json("lab", "status")["closed_leases"]] == ["alice"]
    finally:
        reopened = admin.ok("lab", "reopen", "--reason", "all checked")
    assert ("can be used again" in reopened, lease in reopened) == (True, True)
    alice.ok("lease", "checkpoint", lease)


def test_an_empty_list_of_refusals_says_whose_it_is_and_what_is_hidden(admin, alice):
    assert admin.ok("refusals", "Never-Refused") == "No refusals are listed for never-refused.\n"
    assert alice.ok("refusals", "admin").startswith("Only an admin sees another user's refusals")
