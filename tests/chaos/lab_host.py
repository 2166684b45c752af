"""The lab's agent and its beds, whose devices are real OpenSSH."""

import json

from tests.chaos.history import Arrival
from tests.chaos.serial_device import running_serial_device
from tests.support.containers import Container
from tests.support.logins import entry_of, give_access
from tests.support.openssh import running_sshd

# Its device also has a console and an outlet.
SHELL = "shell"
# The agent runs its jobs, and installs images on it.
HOSTED = "hosted"
# A user who is about to lose their rights logs in to the first, and queues for the second.
DESK, SPARE = "desk", "spare"
# Their devices have a reset. Each holder leaves the file `dirt` there.
APPLIANCES = ("appliance0", "appliance1")
_RESET = """
    echo began $(date +%s.%N) >> resets
    sleep 0.4
    if rm fail 2> /dev/null; then exit 1; fi
    rm -f dirt
    echo done $(date +%s.%N) >> resets
"""
_INSTALL = """
    echo $1 $(date +%s.%N) $(sha256sum < $2 | cut -d ' ' -f 1) >> installs
    sleep 0.4
    rm $2
    echo version $1 > build
"""
_OUTLET = """#!/bin/sh
if [ $1 = status ]; then tail -n 1 switched | cut -d ' ' -f 1; exit; fi
sleep 0.2
echo $1 $(date +%s.%N) >> switched
"""
_RUNNER = {"env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}


class LabHost:
    def __init__(self, stack, relay_to):
        self._stack, self._relay_to = stack, relay_to
        self.name, self.state = "host", stack.folder / "agent"
        # By bed.
        self.devices = {}

    def start(self):
        stack = self._stack
        served = [self._shell(), self._hosted(), *map(self._appliance, APPLIANCES)]
        served += [self._bed(bed, self._device(bed, type="desk")) for bed in (DESK, SPARE)]
        with stack.admin.client(retry_for="1m") as admin:
            beds = json.loads(admin.documents.get("beds").content)
            admin.documents.put("beds", json.dumps(beds | {"beds": [*beds["beds"], *served]}).encode())
            self._start_agent()
            give_access(self, served, {name: sshd.key.read_bytes() for name, sshd in self.devices.items()})
            connection = admin.connect_bed(HOSTED, observe=False, wait="1m")
            assert connection.connected, connection.problems

    def typed_lines(self):
        lines = self._notes(SHELL, "typed") + self._notes(DESK, "typed")
        return [(lease_id, user, float(at)) for lease_id, user, at in lines]

    def switchings(self):
        return [(state, float(at)) for state, at in map(str.split, self._switched.read_text().splitlines())]

    def resets(self):
        return [(f"bed/{bed}/lb0", step, float(at)) for bed in APPLIANCES for step, at in self._notes(bed, "resets")]

    def arrivals(self):
        """Of images, and of the commands that jobs sent through their logins."""
        key = f"bed/{HOSTED}/lb0"
        installs = [Arrival(tag, key, float(at), "image", *got) for tag, at, *got in self._notes(HOSTED, "installs")]
        return installs + [Arrival(tag, key, float(at), "login") for tag, at in self._notes(HOSTED, "visits")]

    def _notes(self, bed, name):
        file = self.devices[bed].home / name
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

    def _bed(self, name, device, **more):
        return {"name": name, "agent": self.name, "devices": [device], "runner": _RUNNER, **more}

    def _device(self, bed, *, is_relayed=False, **fields):
        self.devices[bed] = sshd = self._stack.enter_context(running_sshd("Subsystem sftp internal-sftp"))
        entry = entry_of(sshd, **fields)
        entry["ssh"]["secret"] = bed
        if is_relayed:
            self._stack.relays[bed, 0] = relay = self._relay_to(sshd.port)
            entry["ssh"]["port"], entry["check_time_limit"] = relay.port, "3s"
        return entry

    def _shell(self):
        port = self._stack.port("console", 7001)
        self.console_lines = self._stack.enter_context(running_serial_device(self._stack.folder, port))
        self._stack.relays["console", 0] = relay = self._relay_to(port)
        console, power = f"socket://127.0.0.1:{relay.port}", {"program": "outlet", "off_time": "0.5s"}
        return self._bed(SHELL, self._device(SHELL, type="workstation", console=console, power=power))

    def _hosted(self):
        probes = {"build": {"command": "cat build", "pattern": r"version (\S+)"}}
        device = self._device(HOSTED, is_relayed=True, type="server", probes=probes)
        home = self.devices[HOSTED].home
        (home / "install").write_text(_INSTALL)
        (home / "build").write_text("version 1\n")
        (home / "build").chmod(0o666)
        # Without `image_folder`, it would use this machine's own /var/tmp.
        install = {"commands": ["sh install $build $image"], "parameters": {"build": r"[\w-]+"}, "devices": ["lb0"]}
        return self._bed(HOSTED, device, changes={"install-build": install | {"image_folder": str(home)}})

    def _appliance(self, bed):
        device = self._device(bed, is_relayed=True, type="appliance", reset=["sh reset"], reset_time_limit="6s")
        (self.devices[bed].home / "reset").write_text(_RESET)
        return self._bed(bed, device)

    def _start_agent(self):
        code = self._stack.admin.json("agent", "add", self.name)["join_code"]
        arguments = ["agent", "run", "--state", str(self.state), "--port", "0", "--join", code]
        settings = {"BEDKEEPER_RUN_BROKER": "false", "BEDKEEPER_CHECK_INTERVAL": "3s"}
        self._stack.containers["agent"] = Container("agent", arguments, settings)
        [process] = self._stack.start("agent")
        process.await_words()
        del process.command[-2:]
        (self.state / "agent.toml").write_text(self._stack.isolation)
        (programs := self.state / "power-programs").mkdir(exist_ok=True)
        (programs / "outlet").write_text(_OUTLET)
        (programs / "outlet").chmod(0o755)
        self._switched = programs / "switched"
        self._switched.touch()
