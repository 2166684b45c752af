"""An agent's life as its operator sees it: joining, restarting, being replaced and being removed."""

import ssl
import stat

import pytest

from bedkeeper.contract.agents import format_join_code, parse_join_code
from bedkeeper_agent.systemd_unit import ENDED
from bedkeeper_common.ports import Ports
from tests.support.agent import Agent, running_agent
from tests.support.certificates import self_signed
from tests.support.lab import run, running_lab
from tests.support.waiting import wait_until


def listed(lab, name):
    return next((each for each in lab.admin.json("agent", "list")["agents"] if each["name"] == name), None)


def refusal(state, *arguments):
    done = run("bedkeeperd", "agent", "run", "--state", state, "--port", "0", *arguments, timeout=60)
    assert done.returncode, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def test_an_agent_joins_once_keeps_its_ports_and_keys_and_ends_when_another_host_takes_its_name(lab, tmp_path):
    with running_agent(lab, "rack-2") as agent:
        first = listed(lab, "rack-2")
        assert (first["state"], first["address"]) == ("present", f"127.0.0.1:{first['endpoint']['grpc_port']}")
        assert f"rack-2 present {first['address']}" in " ".join(lab.admin.ok("agent", "list").split())
        assert {stat.S_IMODE(file.stat().st_mode) for file in (agent.state / "identity").iterdir()} == {0o600}
        assert "Another agent is using" in refusal(agent.state)
        assert "works only once" in refusal(tmp_path / "other", "--join", agent.code)
        assert agent.stop() == 0
        assert listed(lab, "rack-2")["state"] == "absent"

        for_another = lab.admin.json("agent", "add", "rack-3")["join_code"]
        assert "belongs to the agent rack-2" in refusal(agent.state, "--join", for_another)
        # As when the answer to the join was lost.
        for record in ("membership.json", "token", "trust"):
            (agent.state / "identity" / record).unlink()
        agent.start("--join", agent.code)
        again = listed(lab, "rack-2")
        assert (again["agent_id"], again["endpoint"]) == (first["agent_id"], first["endpoint"])

        added = lab.admin("agent", "add", "rack-2")
        assert "That agent ends when the code is used" in added.stderr
        assert "works only on this machine" in added.stderr
        successor = Agent(lab, "rack-2", tmp_path / "other")
        try:
            successor.start("--join", added.stdout, "--advertise", "localhost")
            assert agent.popen.wait(60) == ENDED
            assert "the host at localhost joined under its name" in agent.output
            lab.admin.ok("agent", "remove", "rack-2")
            assert successor.popen.wait(60) == ENDED
        finally:
            successor.kill()
        assert "admin removed the agent" in successor.output
        assert listed(lab, "rack-2") is None
        assert agent.code not in agent.output + lab.log("identity")


def test_a_code_for_a_hub_that_cannot_be_reached_says_what_to_do(lab, tmp_path):
    code = parse_join_code(lab.admin.json("agent", "add", "rack-4")["join_code"])
    with Ports() as ports:
        code.orchestrator_address = f"127.0.0.1:{ports.any()}"
        said = refusal(tmp_path, "--join", format_join_code(code))
    assert f"No answer from the hub at {code.orchestrator_address}" in said
    assert "bedkeeperd up --listen" in said
    assert listed(lab, "rack-4")["state"] == "invited"


@pytest.mark.whole_lab
def test_an_agent_trusts_a_private_ca_by_its_code_and_outlasts_the_hub_and_its_signing_key(database_url, tmp_path):
    certificate, key = self_signed(tmp_path / "hub")
    # One file for both, whose key must stay out of the code.
    certificate.write_text(certificate.read_text() + key.read_text())
    tls = ("--tls-cert", certificate, "--tls-key", key)
    with running_lab("--database-url", database_url, *tls) as lab, running_agent(lab) as agent:
        assert "PRIVATE" not in parse_join_code(agent.code).ca
        endpoint, token = agent.record.endpoint, agent.state / "identity/token"
        first_token = token.read_text()
        agent.kill()
        lab.stop()
        agent.start()
        assert "hub_unreachable" in agent.output
        assert ssl.get_server_certificate((endpoint.host, endpoint.grpc_port)) == endpoint.certificate

        signing_key = ("bedkeeperd", "signing-key")
        run(*signing_key, "rotate", "--database-url", database_url, check=True)
        old = run(*signing_key, "list", "--database-url", database_url).stdout.splitlines()[-1].split()[0]
        run(*signing_key, "retire", old, "--force", "--database-url", database_url, check=True)
        lab.start()
        wait_until(lambda: token.read_text() != first_token, "a new token")
        assert (agent.popen.poll(), listed(lab, "rack-1")["state"]) == (None, "present")

        lab.admin.ok("agent", "remove", "rack-1")
        assert agent.popen.wait(60) == ENDED
        lab.stop()
        assert "needs the hub" in refusal(agent.state)
