"""Recognises a lab's own file that was offered as a manifest, so that the advice fits it."""

import json
import re

TABLE, WORKBOOK, PYATS = "a table", "an xlsx workbook", "a pyATS testbed"
NETBOX_DEVICES, NETBOX_ADDRESSES = "NetBox's device export", "NetBox's address export"
LABGRID_PLACES, LABGRID_EXPORTER = "labgrid's list of places", "a labgrid exporter's file"
ZIP_START = b"PK\x03\x04"

_LOOKED_AT = 64 * 1024
_OURS = re.compile(r"""test-bed-manifest|^["']?beds["']? *:|\A\s*[\[{]""", re.IGNORECASE | re.MULTILINE)
_SIGNS = {
    PYATS: r"^testbed *:|^ +connections *:|^devices *:\s+\w[\w.-]* *:",
    LABGRID_PLACES: r"^ +matches *:",
    LABGRID_EXPORTER: r"^ +(?:cls: *)?(?:NetworkService|PDUDaemonPort|\w{1,30}(?:Serial|Power)Port)\b",
    NETBOX_ADDRESSES: r"^\W?IP Address\W+VRF\b",
    NETBOX_DEVICES: r"^\W?Name\W+Status\b.{0,200}\bRole\b",
    # Two lines in a row that have cells, and no key before them.
    TABLE: r"^[^\s:#,;{\[-][^:\n,;\t{\[]*[,;\t].*\n\s{0,9}?[^ \n:#,;{\[-]?[^:\n,;\t{\[]*[,;\t]",
}


def format_for_import(content: bytes) -> str:
    """The file's format if it is one for `bedkeeper import`. Empty for a manifest, an export or anything else."""
    if content.startswith(ZIP_START):
        return WORKBOOK
    text = content[:_LOOKED_AT].decode(json.detect_encoding(content), "replace")
    found = next((name for name, sign in _SIGNS.items() if re.search(sign, text, re.MULTILINE)), "")
    if not found or _OURS.search(text := content.decode(json.detect_encoding(content), "replace")):
        return ""
    # A gateway's export lists its devices, where a testbed names them.
    return "" if re.search(r"^ *devices *:\s*(?:#.*\n\s*){0,20}[-\[]", text, re.MULTILINE) else found


def advice(found: str) -> tuple[str, str]:
    """The problem and its fix."""
    return f"This is {found}, not a manifest.", "Bring it in with `bedkeeper import FILE`."
