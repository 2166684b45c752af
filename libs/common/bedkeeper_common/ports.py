"""Chooses ports, and keeps them while their servers start and restart."""

import errno
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from bedkeeper.contract.addresses import address_of
from bedkeeper_common.durable_files import write_durably
from bedkeeper_common.launch_error import LaunchError

LOOPBACK = "127.0.0.1"


class Ports(ExitStack):
    """Reservations, which last until this is closed."""

    def exactly(self, host: str, port: int) -> int:
        try:
            return self._reserve(host, port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise LaunchError(
                    f"Port {port} on {host} is taken: another program is already listening there. "
                    "Stop it, or choose another port with --port (0 picks a free one)."
                ) from error
            raise LaunchError(
                f"Cannot listen on {address_of(host, port)}: {error.strerror}. Check --listen and --port."
            ) from error

    def any(self, host: str = LOOPBACK, *preferred: int) -> int:
        """The first of `preferred` that is free, or else any free port."""
        for port in preferred:
            with suppress(OSError, OverflowError):
                return self._reserve(host, port)
        return self.exactly(host, 0)

    def remembered(self, file: Path, host: str = LOOPBACK) -> int:
        """The same port as last time, if it is free."""
        port = self.any(host, *([int(file.read_text())] if file.exists() else []))
        write_durably(file, str(port))
        return port

    def _reserve(self, host: str, port: int) -> int:
        holder = self.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, port))
        reserved: int = holder.getsockname()[1]
        # Linux lets a server listen beside a socket that is only bound, and meanwhile gives the port to no one else.
        # Other systems would refuse the server too.
        if sys.platform != "linux":
            holder.close()
        return reserved
