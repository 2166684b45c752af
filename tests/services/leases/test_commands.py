"""Python, SQL and the protos agree on commands and on the names of states."""

import re
from dataclasses import asdict, fields
from importlib.resources import files
from uuid import uuid4

import asyncpg
import pytest

from bedkeeper.api.errors.v1 import errors_pb2
from bedkeeper.api.leases.v1 import fitness_pb2, lease_pb2, reservation_pb2
from bedkeeper_common.database import to_json
from bedkeeper_leases.commands import THE_SERVICE, Command, Release

FIELDS = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass($1) ORDER BY attnum"
LABELS = "SELECT enumlabel FROM pg_enum WHERE enumtypid = $1::text::regtype"


async def test_each_command_has_the_fields_of_its_sql_type(sql):
    in_python = {kind.action: [field.name for field in fields(kind)] for kind in Command.__subclasses__()}
    in_sql = {action: [row[0] for row in await sql.fetch(FIELDS, f"leases.{action}_command")] for action in in_python}
    assert in_python == in_sql
    assert "lease_id" in in_sql["release"]


@pytest.mark.parametrize("spoil", [lambda sent: sent | {"holder_olny": True}, lambda sent: {"lease_id": uuid4()}])
async def test_a_command_with_an_unknown_or_a_missing_field_is_refused(sql, spoil):
    def send(arguments):
        command = {"action": "release", "sender": THE_SERVICE, "arguments": arguments}
        return sql.fetchval("SELECT leases.change($1)", to_json([command]))

    release = asdict(Release(lease_id=uuid4(), process_may_be_running=False))
    assert "REASON_NOT_FOUND" in await send(release)
    with pytest.raises(asyncpg.RaiseError, match="release_command has the fields"):
        await send(spoil(release))


async def test_each_enum_has_the_values_of_its_proto(sql):
    for name in ("LeaseState", "Term", "Purpose", "HandOverPolicy", "EndCause", "EventKind"):
        labels = await sql.fetch(LABELS, "leases." + re.sub("(?<=.)(?=[A-Z])", "_", name).lower())
        assert {row[0] for row in labels} == set(getattr(lease_pb2, name).keys()[1:])


def test_the_sql_spells_only_names_that_the_protos_have():
    sql = "".join(file.read_text() for file in (files("bedkeeper_leases") / "functions").iterdir())
    spelled = set(re.findall(r"'([A-Z]+_[A-Z_]+)'", sql))
    enums = [*lease_pb2.DESCRIPTOR.enum_types_by_name.values(), errors_pb2.Reason.DESCRIPTOR]
    assert spelled
    enums = [*enums, reservation_pb2.ReservationState.DESCRIPTOR, *fitness_pb2.DESCRIPTOR.enum_types_by_name.values()]
    assert spelled <= {value.name for enum in enums for value in enum.values}


async def test_every_function_passes_the_checks_that_loading_skips(sql):
    defined = "SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'leases'::regnamespace"
    assert {await sql.execute(row[0]) for row in await sql.fetch(defined)} == {"CREATE FUNCTION"}
