"""A regular package, because textfsm installs one of this name, which would outrank a namespace package."""

import os

# No test may read or write what the developer's own `bedkeeper login` left. Nothing can be made under this path, so a
# test that signs in names a folder of its own.
os.environ["BEDKEEPER_CONFIG_DIR"] = f"{os.devnull}/bedkeeper"
