"""The state folder of an earlier release's demo lab, under today's `up --demo`."""

import json
from pathlib import Path

import pytest

from bedkeeper_launcher import demo
from tests.support.agent import running_agent
from tests.support.lab import Lab
from tests.support.postgres import reachable_folder
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(600)


def test_it_keeps_its_data_gains_an_agent_and_leaves_the_agents_name_to_a_real_host(shared_release):
    def jobs_of(lab):
        """By the old command, which both hubs answer."""
        return json.loads(shared_release.ok("bedkeeper", "job", "list", "--json", env=lab.admin.env))["jobs"]

    with reachable_folder() as folder:
        old = Lab(folder / "state", ["--demo"], shared_release.env, shared_release.bin / "bedkeeperd")
        try:
            old.start()
            shared_release.ok("bedkeeper", "upgrade", "bed-a", "--build", "Edge_11", env=old.admin.env)
            shared_release.ok("bedkeeper", "instrument", "query", "shared/dmm", "*IDN?", env=old.admin.env)
            booking = old.admin.json("book", "bed-b")
            jobs = jobs_of(old)
        finally:
            old.stop()

        lab = Lab(folder / "state", ["--demo"], {})
        try:
            lab.start()
            assert jobs_of(lab)[-len(jobs) :] == jobs
            assert booking["lease_id"] in lab.admin.ok("lease", "list", "--json")
            wait_until(lambda: "*IDN?" in lab.admin("instrument", "log", "shared/dmm").stdout, "the broker's log")
            job = lab.admin.json("job", "submit", Path(demo.__file__).with_name("suite"), "--build", "Edge_11")
            assert (job["executor"], job["succeeded"]) == ("agent.rack-1", True)

            lab.stop()
            lab.start()
            lab.admin.ok("job", "submit", Path(demo.__file__).with_name("suite"), "bed-a")
            with running_agent(lab, "rack-1") as real:
                wait_until(lambda: "so it stays stopped" in lab.output, "the demo's agent to end")
                joined = real.record.agent_id
                lab.stop()
                lab.start()
                assert real.record.agent_id == joined
        finally:
            lab.stop()
