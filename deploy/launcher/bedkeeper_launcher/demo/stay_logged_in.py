"""Logs in to the demo's load balancer, as `bedkeeper ssh bed-a/lb0` does, and stays until the session is cut."""

import asyncio
import json
import sys

import asyncssh


async def main() -> None:
    login = json.load(sys.stdin)["logins"]["lb0"]
    own = {name: login[name] for name in ("host", "port", "username", "password")}
    pinned = [asyncssh.import_public_key(login["host_key"])]
    async with asyncssh.connect(**own, known_hosts=(pinned, [], []), client_keys=None, config=None) as connection:
        shell = await connection.create_process(stderr=asyncssh.STDOUT)
        shell.stdin.write("show version\n")
        try:
            async for line in shell.stdout:
                print(line.removeprefix("lb0> ").strip(), flush=True)
        except asyncssh.DisconnectError as cut:
            print(cut.reason)
    try:
        await asyncssh.connect(**own, known_hosts=(pinned, [], []), client_keys=None, config=None)
    except asyncssh.Error:
        print("The same login is now refused.")
    else:
        sys.exit("The login still works.")


if __name__ == "__main__":
    asyncio.run(main())
