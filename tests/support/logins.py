"""Puts devices behind a lab's agent, and uses their logins."""

import asyncio

import asyncssh

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, SshLogin
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.secret_store import SecretStore
from tests.support.booking import manifest_of


def entry_of(sshd, name="lb0", **more):
    """A loopback OpenSSH device, for a manifest. Its key is the secret "lab-key"."""
    ssh = {"host": "127.0.0.1", "port": sshd.port, "user": "admin", "secret": "lab-key"}
    return {"name": name, "type": "load-balancer", "platform": "linux", "ssh": ssh, **more}


def serve(lab, beds, secrets):
    """Publishes the beds as the agent's, stores the secrets, and pins the host keys. It runs no probe."""
    with lab.admin.client() as admin:
        admin.documents.put("beds", manifest_of(*({"agent": lab.agent.name} | bed for bed in beds)))
    give_access(lab.agent, beds, secrets)


def give_access(agent, beds, secrets):
    for name, secret in secrets.items():
        SecretStore(agent.state).put(name, secret)

    async def pin():
        for bed in beds:
            for each in filter(lambda device: "ssh" in device, bed["devices"]):
                device = AssignedDevice(path=f"bed/{bed['name']}/{each['name']}".lower(), ssh=SshLogin(**each["ssh"]))
                await DeviceLogins(agent.state).pin_host_key(device, accept_changed=True)

    asyncio.run(pin())


def connect(login, **options):
    """By password, with the agent's host key checked."""
    known = ([asyncssh.import_public_key(login.host_key)], [], [])
    own = {"username": login.username, "password": login.password, "known_hosts": known}
    return asyncssh.connect(login.host, login.port, client_keys=None, config=None, **own | options)


def run_on(login, command):
    async def run():
        async with connect(login) as connection:
            return (await connection.run(command, check=True)).stdout

    return asyncio.run(run())
