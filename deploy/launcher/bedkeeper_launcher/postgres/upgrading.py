"""`bedkeeperd upgrade-postgres`. It copies the data, which unlike pg_upgrade works between any two builds."""

import asyncio
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bedkeeper_common.launch_error import LaunchError
from bedkeeper_common.ports import Ports
from bedkeeper_launcher.postgres import dumps
from bedkeeper_launcher.postgres.cluster import Cluster, data_version
from bedkeeper_launcher.postgres.programs import SETTING, find_clients, installed, newest_programs, usual_folders
from bedkeeper_launcher.state import StateDirectory
from bedkeeper_leases import closing


def upgrade_cluster(folder: Path, old_bin: Path | None) -> str:
    state = StateDirectory(folder)
    state.require_own()
    if (version := data_version(folder)) is None:
        raise LaunchError(f"{folder} holds no private cluster. Name the lab with --state.")
    newest, programs = newest_programs()
    if newest <= version:
        return f"The lab is on PostgreSQL {version}, and no newer one was found. {SETTING} can name its programs."
    old_programs = dict(installed([old_bin] if old_bin else usual_folders("initdb"))).get(version)
    if old_programs is None:
        raise LaunchError(
            f"PostgreSQL {version} must read this lab's data once more, and was not found. Install it, for example "
            f"with `conda create -p DIR -c conda-forge postgresql={version}`, and give --old-bin DIR/bin."
        )
    _, clients = find_clients(newest)
    old = Cluster(folder, state.log("postgres"), programs=old_programs)
    with state.explaining_full_disk(), state.owned(), Ports() as ports, ExitStack() as stack:
        state.require_whole()
        stack.callback(old.stop)
        old.start(port := ports.any())
        origin = asyncio.run(closing.present_origin(dumps.settings_for(old.url(port))))
        dump = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        dumps.dump(clients, old.url(port), dump)
        old.stop()
        dump.seek(0)
        with old.replacing(programs, ports.any()) as url:
            dumps.load(clients, url, dump)
            asyncio.run(closing.accept_move(dumps.settings_for(url), origin))
    return f"The lab has moved from PostgreSQL {version} to {newest}, in {programs}. Start the hub."
