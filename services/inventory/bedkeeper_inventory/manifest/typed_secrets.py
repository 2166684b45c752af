"""Finds passwords and keys that were typed into a manifest. No problem here repeats what it found."""

import re

from bedkeeper_inventory.manifest.nodes import Node, field_name
from bedkeeper_inventory.manifest.report import Report

FIX = "Store it on the lab host with `bedkeeperd agent secret NAME`, and write only that name, as in 'secret: NAME'."
_PEM = "PRIVATE KEY-----"
_SECRET_KEY = re.compile(
    r"(?:^|_)(?:pass(?:word|wd|phrase)?|pwd?|private_?key)(?:$|[\s:=])|^(?:ssh_|api_)?(?:key|token)$|^enable$"
)
# A change may fill a password in from a parameter, as in ftp://user:$password@host.
_IN_URL = re.compile(r"://[^/\s:@]*:(?!\$\{?\w+\}?@)[^\s/]+@|[?&](?:pass(?:word|wd)?|token)=[^$&\s]", re.IGNORECASE)
_HINT = re.compile(r"pass|pwd|secret|private.?key|token|enable|://.*@", re.IGNORECASE)


def may_hold_a_secret(line: str) -> bool:
    return bool(_HINT.search(line))


def refuse_private_keys(content: bytes, report: Report) -> bool:
    """Anywhere in the file, since its comments are stored too. Gives whether there is one."""
    # The UTF-16 form, less its last byte, is in both byte orders.
    for marker in (_PEM.encode(), _PEM.encode("utf-16-le")[:-1]):
        if (start := content.find(marker)) >= 0:
            line = content.count(b"\n", 0, start) + 1
            report.error("", f"Line {line} holds a private key, and a manifest is kept for good.", FIX)
            return True
    return False


def refuse_passwords(node: Node) -> bool:
    """At any depth. Gives whether there is one."""
    if isinstance(node.value, str) and _IN_URL.search(node.value):
        node.error("This URL holds a password, and a manifest is kept for good.", FIX)
        return True
    found = False
    if isinstance(node.value, list):
        for item in node.items():
            found |= refuse_passwords(item)
    elif isinstance(node.value, dict):
        for entry in node.entries():
            found |= _refuse_entry(node, entry)
    return found


def _refuse_entry(parent: Node, entry: Node) -> bool:
    name = field_name(entry.key)
    # The keys of these are names that the lab chose, such as a change called set-password.
    is_a_name = field_name(parent.key) in ("changes", "parameters")
    if is_a_name or not _SECRET_KEY.search(name):
        return refuse_passwords(entry)
    # With its colon or the space after it missing, the password is part of the key.
    place = entry if name.isidentifier() else parent
    fix = FIX.replace("'secret:", "'enable_secret:") if name.startswith("enable") else FIX
    place.error("A manifest is kept for good, so it holds no password or key.", fix)
    return True
