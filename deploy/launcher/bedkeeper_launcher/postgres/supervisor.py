"""Runs a PostgreSQL program, and stops it when standard input closes or on SIGTERM: `supervisor.py UID GID COMMAND...`.

Standard input is a pipe from the launcher, which the kernel closes however the launcher ends, `kill -9` included.
"""

import os
import signal
import subprocess
import sys
import threading


def main(uid: int, gid: int, command: list[str]) -> int:
    if uid == os.geteuid():
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    else:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, user=uid, group=gid, extra_groups=[])

    def stop(*_: object) -> None:
        child.send_signal(signal.SIGINT)  # PostgreSQL's fast shutdown. After SIGTERM it would wait for its clients.

    def stop_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop()

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    status = child.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
