"""An agent's life as its operator sees it: joining, restarting, being replaced and being removed."""

from tests.support.agent import running_agent


def listed(lab, name):
    return next((each for each in lab.admin.json("agent", "list")["agents"] if each["name"] == name), None)


def test_an_agent_joins_restarts_without_a_code_and_stops_when_removed(lab):
    with running_agent(lab, "rack-2") as agent:
        first = listed(lab, "rack-2")
        assert first["state"] == "present"
        assert agent.stop() == 0
        assert listed(lab, "rack-2")["state"] == "absent"
        agent.start()
        assert listed(lab, "rack-2")["endpoint"] == first["endpoint"]
        lab.admin.ok("agent", "remove", "rack-2")
        assert agent.popen.wait(60) == 78
        assert "admin removed the agent" in agent.output
