"""The metrics, the alerts and the dashboard's queries, in a real Prometheus."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from bedkeeper import errors
from tests.support.compose import unknown_job
from tests.support.gateway import opener_trusting
from tests.support.lab import paused
from tests.support.tools import ROOT, output_of, tool
from tests.support.waiting import wait_until

PANELS = json.loads((ROOT / "deploy/observability/dashboard.json").read_text())["panels"]


def test_the_alerts_fire_when_they_should_and_not_before():
    assert "SUCCESS" in output_of(tool("promtool"), "test", "rules", Path(__file__).with_name("alerts-test.yaml"))


def test_every_panel_and_alert_finds_what_happened_in_the_lab(compose):
    def values(query):
        found = compose.ask_prometheus("query", query=query.replace("$__rate_interval", "1m"))["result"]
        return [float(each["value"][1]) for each in found if each["value"][1] != "NaN"]

    def await_value(query, expected):
        wait_until(lambda: values(query) == [expected], f"{query} to be {expected}", interval=0.3)

    def rise(series):
        return f"sum(max_over_time({series}[1h]) - min_over_time({series}[1h]))"

    compose.start_prometheus()
    await_value('sum(up{job="bedkeeper"})', 6)
    await_value("sum(bedkeeper_state_readable)", 4)
    with compose.alice.client() as alice, compose.mia.client() as mia, ThreadPoolExecutor() as threads:
        job, booking = unknown_job(compose), alice.book("bed-b")
        with pytest.raises(errors.LeaseUnavailable):
            mia.book("bed-b", wait="0.2s")
        maintaining = threads.submit(mia.book, "bed-b", maintenance=True, wait="2m")
        await_value("max(bedkeeper_queue_length)", 1)
        await_value('max(bedkeeper_beds{state="held"})', 1)
        await_value('max(bedkeeper_beds{state="frozen"})', 1)
        await_value("max(bedkeeper_jobs_unknown)", 1)
        await_value("max(bedkeeper_oldest_unknown_seconds) > bool 0", 1)
        await_value('count(ALERTS{alertname="BedFrozen",bed="bed-a"})', 1)
        alice.leases.give_way(booking)
        maintaining.result()
    with compose.admin.client() as admin:
        admin.jobs.wait(admin.jobs.dispose(job, "checked"))

    await_value(rise('bedkeeper_jobs_ended_total{outcome="unknown"}'), 1)
    await_value("max(bedkeeper_oldest_unknown_seconds)", 0)
    await_value('max(bedkeeper_beds{state="under_maintenance"})', 1)
    for series in ("requested", "yielded"):
        await_value(rise(f'bedkeeper_hand_overs_total{{step="{series}"}}'), 1)
    for series in ("granted", "timed_out"):
        await_value(rise(f'bedkeeper_queue_wait_seconds_count{{outcome="{series}"}}'), 1)
    assert [target["expr"] for panel in PANELS for target in panel["targets"] if not values(target["expr"])] == []
    assert {rule["health"] for rule in compose.ask_prometheus("rules")["groups"][0]["rules"]} == {"ok"}
    compose.processes["prometheus"][0].kill()


def test_state_that_cannot_be_read_is_left_out_and_the_calls_are_still_there(compose):
    def scraped():
        with opener_trusting(compose.ca).open(f"https://{compose.address('orchestrator', 7490)}/metrics") as page:
            text = page.read().decode()
        return text, {each.name: each.samples for each in text_string_to_metric_families(text)}

    text, before = scraped()
    output_of(tool("promtool"), "check", "metrics", input=text)
    with paused(psutil.Process(compose.processes["inventory"][0].popen.pid)):
        _, during = scraped()
    compose.await_recovery()
    assert [each["bedkeeper_state_readable"][0].value for each in (before, during)] == [1, 0]
    assert ("bedkeeper_beds" in before, "bedkeeper_beds" in during, "bedkeeper_calls" in during) == (True, False, True)
