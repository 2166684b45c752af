"""Agents as real processes, joined to a lab of real processes by the real commands."""

from contextlib import contextmanager

import psutil

from tests.support.forking import start_server
from tests.support.lab import CLEAN_ENV, refuse_in_quick_run, run_warm, running_lab
from tests.support.postgres import reachable_folder
from tests.support.waiting import wait_until


class Agent:
    def __init__(self, lab, name, state, env=()):
        refuse_in_quick_run()
        self.lab, self.name, self.state = lab, name, state
        # A broker would open the instruments of the sample manifests, which are not ours.
        # An idle check would log in to a test's device at a moment that the test does not choose.
        self._env = CLEAN_ENV | {"BEDKEEPER_RUN_BROKER": "false", "BEDKEEPER_CHECK_INTERVAL": "24h"} | dict(env)
        self._output = state.with_suffix(".out")
        self.popen = None

    def start(self, *arguments):
        """Returns once it serves. After the first start it needs no arguments, and has the same ports."""
        command = ["agent", "run", "--state", self.state, "--port", "0", *map(str, arguments)]
        starts = self.output.count('"serving"')
        self.popen = start_server(command, self._env, self._output)
        wait_until(lambda: self.popen.poll() is not None or self.output.count('"serving"') > starts, "the agent")
        assert self.popen.poll() is None, self.output

    def join(self, *arguments):
        self.code = self.lab.admin.json("agent", "add", self.name)["join_code"]
        self.start("--join", self.code, *arguments)

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(60)

    def kill(self):
        self.popen.kill()
        self.popen.wait(60)

    def command(self, *arguments, **options):
        """`bedkeeperd agent ARGUMENTS --state ...`, such as `command("secret", "lab-key", input=key)`."""
        return run_warm("bedkeeperd", "agent", *arguments, "--state", self.state, env=self._env, **options)

    @property
    def process(self):
        """For `paused`."""
        return psutil.Process(self.popen.pid)

    @property
    def output(self):
        """Of all its starts."""
        return self._output.read_text() if self._output.exists() else ""

    @property
    def record(self):
        """What the hub says of it, with its ports and keys in `.endpoint`."""
        with self.lab.admin.client() as admin:
            return admin.agents.get(self.name)


@contextmanager
def running_agent(lab, name="rack-1", *arguments, env=()):
    with reachable_folder() as folder:
        agent = Agent(lab, name, folder / "agent", env)
        try:
            agent.join(*arguments)
            yield agent
        finally:
            if agent.popen:
                agent.stop()


@contextmanager
def lab_with_agent(postgres, *arguments):
    """A lab with the sample beds, `lab.agent` (rack-1), and the users `lab.alice` and `lab.bob`."""
    url = postgres.new_database()
    with running_lab("--database-url", url, *arguments) as lab, running_agent(lab) as agent:
        lab.database_url, lab.agent = url, agent
        lab.alice, lab.bob = lab.user("alice"), lab.user("bob")
        yield lab
