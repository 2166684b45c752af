"""The bedkeeperd launcher."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036 (it is installed with the client, which runs on 3.9)
    sys.exit(
        f"bedkeeperd needs Python 3.11 or newer, and this is {sys.version.split()[0]}. Only the client runs on it. "
        "Install Bedkeeper's [server], [agent] or [gateway] extra with a newer Python."
    )
