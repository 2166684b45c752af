"""A device at the end of a serial cable, behind real ser2net."""

import os
import pty
import re
import select
import threading
import tty
from contextlib import contextmanager

from tests.support.consoles_and_power import running_ser2net

# The lease, the user, and when they sent it.
LINE = re.compile(r"([0-9a-f-]{36}) (\S+) (\d+\.\d{6})")


@contextmanager
def running_serial_device(folder, port):
    """It prints each line back. Gives the list of those that it has heard."""
    heard, is_over, (own_end, port_end) = [], threading.Event(), pty.openpty()
    tty.setraw(port_end)

    def answer():
        rest = b""
        while not is_over.is_set():
            if select.select([own_end], [], [], 0.5)[0]:
                *lines, rest = (rest + os.read(own_end, 65536)).split(b"\n")
                for line in lines:
                    # Ctrl-U erases what came before it.
                    if found := LINE.fullmatch(line.rpartition(b"\x15")[2].decode(errors="replace")):
                        heard.append((found[1], found[2], float(found[3])))
                        os.write(own_end, f"{found[0]}\n".encode())

    (thread := threading.Thread(target=answer, daemon=True)).start()
    try:
        with running_ser2net(folder, os.ttyname(port_end), "socket", port):
            yield heard
    finally:
        is_over.set()
        thread.join(5)
        os.close(own_end)
        os.close(port_end)
