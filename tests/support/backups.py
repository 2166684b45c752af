"""Dumps the database of a running lab, and restores it in place."""

from bedkeeper_launcher.postgres.programs import find_programs
from tests.support.postgres import query
from tests.support.tools import output_of

_DISCONNECT = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()
"""


def back_up(lab, dump):
    output_of(find_programs() / "pg_dump", "--format", "custom", "--file", dump, lab.database_url)


def restore_and_reopen(lab, dump, *statements):
    programs, url = find_programs(), lab.database_url
    for name in ("dispatch", "leases"):
        lab.service(name).suspend()
    try:
        query(url, _DISCONNECT)
        output_of(programs / "pg_restore", "--clean", "--no-owner", "--single-transaction", "--dbname", url, dump)
        for statement in statements:
            query(url, statement)
    finally:
        for name in ("dispatch", "leases"):
            lab.kill(name)
    lab.await_recovery()
    with lab.admin.client(retry_for="1m") as admin:
        assert admin.reopen(reason="nobody is on a bed")
