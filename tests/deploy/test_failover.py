"""The manual's failover recipe, run word for word on two real servers."""

import asyncio
import os
import re
import subprocess
import textwrap
from contextlib import ExitStack

import pytest

from bedkeeper import errors
from bedkeeper_common.callers import Service
from bedkeeper_common.ports import Ports
from bedkeeper_launcher.postgres.account import choose_account
from bedkeeper_launcher.postgres.programs import find_programs
from tests.support.booking import LAB, book, facts, publish
from tests.support.hub import running_hub
from tests.support.lab import BIN, CLEAN_ENV
from tests.support.postgres import reachable_folder
from tests.support.standby import await_replay
from tests.support.tools import ROOT, output_of
from tests.support.waiting import eventually, wait_until

SECTION = (ROOT / "docs/run/operations.md").read_text().split("### Failover")[1].split("\n## ")[0]
ALLOW, MAKE_STANDBY, CHECK, STOP, PROMOTE, REOPEN, SET_ASIDE = map(
    textwrap.dedent, re.findall(r"(?ms)^   ```sh\n(.*?)^   ```", SECTION)
)


class Host:
    def __init__(self, folder, port, other_port):
        self.url = f"postgresql://bedkeeper@127.0.0.1:{port}/postgres"
        account = choose_account(folder / "data")
        folder.mkdir()
        os.chown(folder, account.pw_uid, account.pw_gid)
        env = {
            "PATH": f"{find_programs()}:{os.defpath}",
            "PGDATA": str(folder / "data"),
            "PGHOST": "127.0.0.1",
            "PGPORT": str(port),
            "PGUSER": "bedkeeper",
            "PRIMARY": f"host=127.0.0.1 port={other_port}",
            "NETWORK": "127.0.0.0/8",
            "PASSWORD": "it's a secret",
        }
        self._options = {"env": env, "cwd": folder, "user": account.pw_uid, "timeout": 120}

    def __call__(self, script):
        return output_of("sh", "-ec", script, **self._options)

    def kill(self):
        subprocess.run(["pg_ctl", "stop", "--mode", "immediate"], capture_output=True, **self._options)


@pytest.mark.whole_lab
async def test_the_recipe_fails_over_after_a_crash_and_back_again_with_every_lease():
    with reachable_folder() as folder, Ports() as ports, ExitStack() as stack:
        first, second = ports.any(), ports.any()
        primary, standby = Host(folder / "db1", first, second), Host(folder / "db2", second, first)
        for host in (primary, standby):
            stack.callback(host.kill)
        primary(r"""
            initdb --username bedkeeper --encoding UTF8 --no-sync --auth trust
            echo "host all bedkeeper 127.0.0.1/32 trust" >"$PGDATA/pg_hba.conf"
            printf "listen_addresses='127.0.0.1'\nunix_socket_directories=''\nfsync=off\n" >>"$PGDATA/postgresql.conf"
            pg_ctl start --log "$PGDATA.log"
        """)
        primary(ALLOW)
        url = f"postgresql://bedkeeper@127.0.0.1:{first},127.0.0.1:{second}/postgres?target_session_attrs=primary"
        async with running_hub(url, Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR) as hub:
            await publish(hub, LAB)
            env = CLEAN_ENV | {"PATH": f"{BIN}:{os.defpath}", "BEDKEEPER_TOKEN": hub.admin.token}
            env["BEDKEEPER_ADDRESS"] = hub.addresses[Service.ORCHESTRATOR]
            lost, booked = (errors.Unavailable, errors.OutcomeUnknown), set()

            def fail_over(old, new, crashes):
                new(MAKE_STANDBY)
                wait_until(lambda: "streaming" in old(CHECK), "the standby")
                await_replay(old.url, new.url)
                if crashes:
                    old.kill()
                old(STOP)
                new(PROMOTE)
                old(SET_ASIDE)

            async def is_closed():
                return (await hub.admin.leases.ListKeys()).HasField("closure")

            for bed in ("bed-a", "bed-b"):
                booked.add((await book(hub.admin, bed)).lease.lease_id)
                await asyncio.to_thread(fail_over, primary, standby, crashes=bed == "bed-a")
                primary, standby = standby, primary
                await eventually(is_closed, "the hub to notice", ignoring=lost)
                await eventually(lambda: facts(hub.admin, "bed-c"), "the other services", ignoring=lost)
                with pytest.raises(errors.LeaseUnavailable, match="closed: the database failed over"):
                    await book(hub.admin, "bed-c")
                assert "failed over" in await asyncio.to_thread(output_of, "sh", "-ec", REOPEN, env=env)
                assert {each.lease_id for each in (await hub.admin.leases.ListLeases()).leases} == booked
            await book(hub.admin, "bed-c")
