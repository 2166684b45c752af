"""An agent is the broker of the instruments that name it."""

from bedkeeper import errors
from bedkeeper_simulation.instruments import Scpi, on_socket
from tests.support.agent import running_agent
from tests.support.booking import LAB, bed, device, manifest_of
from tests.support.waiting import wait_until


def test_an_agent_serves_its_instruments_from_a_new_manifest_and_makes_them_safe_after_a_crash(lab, tmp_path):
    supply, meter = Scpi("supply", {}), Scpi("meter", {"MEAS:VOLT": "5.0"})
    env = {"BEDKEEPER_RUN_BROKER": "true", "BEDKEEPER_BROKER_LOCKS": str(tmp_path)}
    with (
        on_socket(supply, 0) as supply_at,
        on_socket(meter, 0) as meter_at,
        running_agent(lab, "bench", env=env) as agent,
        lab.admin.client() as admin,
        lab.user("ida", features=["beds", "instruments"]).client(retry_for="30s") as ida,
    ):
        psu = device("psu", "supply", connection={"broker": "Bench", "visa": supply_at}, safe_state=["OUTP OFF"])
        dmm = device("dmm", "dmm", connection={"broker": "bench", "visa": meter_at}, access="time-shared")
        admin.documents.put("beds", manifest_of(bed("bench-bed", psu), shared=[dmm]))
        located = wait_until(lambda: ida.locate("shared/dmm").broker, ignoring=errors.DeviceUnavailable)
        assert (located, ida.instrument("shared/dmm").query("MEAS:VOLT?")) == ("bench", "5.0")

        booking = ida.book("bench-bed")
        ida.instrument("bench-bed/psu", booking).write("VOLT 5")
        ida.release(booking)
        assert ida.leases.marks_left_by(ida.leases.get(booking)) == []

        booking = ida.book("bench-bed")
        ida.instrument("bench-bed/psu", booking).write("OUTP ON")
        agent.kill()
        admin.leases.force_release(booking, "smoke")
        shown = lab.admin.ok("bed", "show", "bench-bed")
        assert "Pinned by the broker bench" in shown
        assert "until it has finished with the instrument" in shown
        assert "If the broker bench is gone for good" in shown
        agent.start()
        ida.release(ida.book("bench-bed", wait="1m"))
        wait_until(lambda: supply.received.endswith(b"OUTP OFF\n"), "the safe state")
        admin.documents.put("beds", LAB)
