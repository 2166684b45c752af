"""`bedkeeperd up`."""

import shlex
import signal
import sys
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

from bedkeeper_launcher.admin_env import AdminEnvRenewal
from bedkeeper_launcher.demo.agent import AGENT, is_name_taken, start_demo_agent
from bedkeeper_launcher.demo.instruments import demo_instruments
from bedkeeper_launcher.demo.lab import BED, connect_demo_bed, demo_devices, has_own_manifest, publish_demo_beds
from bedkeeper_launcher.hub import Hub, running_hub
from bedkeeper_launcher.log_rotation import rotate_logs
from bedkeeper_launcher.plan import Plan

_POLL = timedelta(milliseconds=100)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def stop_on_signals() -> None:
    """The first SIGINT or SIGTERM raises KeyboardInterrupt. Later ones must not cut the clean-up short."""

    def stop(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)


def run_until_stopped(plan: Plan, *, demo: bool) -> None:
    stop_on_signals()
    with suppress(KeyboardInterrupt), running_hub(plan) as hub, ExitStack() as stack:
        if not hub.admin_token:
            _report("The user admin is disabled, so admin.env has no token. See `bedkeeperd admin-token --user NAME`.")
        elif demo:
            _add_demo_lab(hub, stack)
        hub.state.save_admin_env(hub.admin_settings)
        _report(
            f"Bedkeeper is up at {hub.admin_settings['BEDKEEPER_ADDRESS']}. Ctrl-C stops it. In another terminal:\n"
            f"  source {shlex.quote(str(hub.state.admin_env))}\n"
            "  bedkeeper bed list"
            + (f"\nThe lab board is at {hub.board_url}. Sign in with the token in that file." if plan.board else "")
        )
        renewal = AdminEnvRenewal(hub, _report)
        while True:
            hub.restart_stopped(_report)
            renewal.renew_if_due(datetime.now(UTC))
            if not hub.state.full_disk():  # A copy would take the last room from PostgreSQL.
                rotate_logs(hub.state.logs)
            time.sleep(_POLL.total_seconds())


def _add_demo_lab(hub: Hub, stack: ExitStack) -> None:
    if is_own := has_own_manifest(hub):
        _report("The lab has a manifest already, so the demo beds were not published.")
        if not hub.state.demo_bed.exists():
            return
    if is_name_taken(hub):
        _report(f"Another host is now the agent {AGENT}, so the demo's devices and instruments were not started.")
        return
    bed, resources = stack.enter_context(demo_devices(hub)), stack.enter_context(demo_instruments(hub))
    if not is_own:
        publish_demo_beds(hub, bed, resources)
    start_demo_agent(hub, bed)
    # As when somebody has held the bed since before an upgrade.
    if not is_own and (problems := connect_demo_bed(hub, bed)):
        _report(f"Run `bedkeeper bed connect {BED}` before its next job. {' '.join(problems)}")


def _report(message: str) -> None:
    # A closed terminal or pipe is no reason to take the lab down.
    with suppress(OSError):
        print(message, file=sys.stdout, flush=True)
