"""`bedkeeper import`, from each format's files to a booking."""

import asyncio
import json
import logging
from pathlib import Path

import pytest

from bedkeeper import errors
from bedkeeper_common.callers import Service
from tests.support.booking import addresses_of, book, publish
from tests.support.lab import Shell

SAMPLES = Path(__file__).parents[2] / "clients/python/importing/samples"
FORMATS = {
    "bed-a": ["lab.xlsx"],
    "R101": ["netbox_devices.csv", "netbox_addresses.csv"],
    "core-pair": ["testbed.yaml"],
    "imx8-1": ["places.yaml", "rack1.yaml"],
}
EMPTY = b"# Kept.\nschema: test-bed-manifest@1\nbeds: []\n"


async def test_each_format_imports_into_a_bed_that_can_be_booked(hub, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    shell = Shell({"BEDKEEPER_ADDRESS": hub.addresses[Service.ORCHESTRATOR], "BEDKEEPER_TOKEN": hub.admin.token})
    shown = []

    async def command(*arguments, code=0):
        done = await asyncio.to_thread(shell, *arguments)
        shown.append(done.stdout + done.stderr)
        assert done.returncode == code, shown[-1]
        return shown[-1]

    async def stored():
        return (await hub.admin.documents.GetDocument(reference="beds")).content

    await publish(hub, EMPTY)
    assert "Dry run" in await command("import", SAMPLES / "lab.csv", "--dry-run")
    assert ("+ bed bed-a" in shown[-1], "Left out: the column root_password" in shown[-1]) == (True, True)
    assert "This is a pyATS testbed" in await command("doc", "put", "beds", SAMPLES / "testbed.yaml", code=1)
    assert "bedkeeper import" in shown[-1]
    with pytest.raises(errors.InvalidDocument, match="a table, not a manifest"):
        await publish(hub, b"name;type\nd;dut\n")
    (twice := tmp_path / "twice.csv").write_text("name,type,ipv4\nd,dut,192.0.2.1/28\ne,dut,192.0.2.1/28\n")
    problem = f"{twice}, row 3: 192.0.2.1 is also on d, at {twice}, row 2."
    assert problem in await command("import", twice, "--bed", "x", code=1)
    assert await stored() == EMPTY

    with shell.client() as lab:
        for name, files in FORMATS.items():
            paths, columns = [SAMPLES / each for each in files], {"bed": "Rack"} if name == "R101" else {}
            first = await asyncio.to_thread(lab.documents.import_files, paths, columns=columns)
            again = await asyncio.to_thread(lab.documents.import_files, paths, columns=columns)
            assert f"+ bed {name}" in first.published.changes
            assert (again.published.version, again.published.changes) == (first.published.version, [])
            assert not [warning for warning in first.warnings if "In the resulting manifest" in warning]
            shown.append(repr(first))
            booked = await book(hub.admin, name, addresses={"192.0.2.128/29": 1} if name == "R101" else ())
            # Of the /29, the ports have two, one floats, and NetBox knows two more.
            assert name != "R101" or addresses_of(booked) == ["192.0.2.134"]
    assert "No agent serves this bed" in "".join(shown)
    answer = json.loads(await command("import", SAMPLES / "lab.csv", "--json"))
    assert (answer["changes"], answer["digest"], len(answer["left_out"])) == ([], answer["previous_digest"], 3)
    assert (await stored()).startswith(b"# Kept.\n")
    assert "hunter2" not in "".join([*shown, caplog.text, (await stored()).decode()]).lower()
