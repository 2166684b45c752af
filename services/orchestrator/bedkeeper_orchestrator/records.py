"""The compact form in which a run is stored."""

import base64
import hashlib
import zlib

from bedkeeper.api.orchestrator.v1.run_pb2 import Run

# No encoded message begins with a zero, so this tells a packed record from a plain one, which release 0.1.0 stored.
_PACKED = b"\0"
# Stored records refer to these bytes. To change them, add a format with another marker.
_COMMON_TEXT = b"router console power-supply shared/ ip/ 192.168. 2001:db8: ::1/64 /24 server client load-balancer bed/"
_NO_HEADER = -zlib.MAX_WBITS
_DIGEST_BYTES = 15


def packed(run: Run, lease_id: str) -> bytes:
    packer = zlib.compressobj(wbits=_NO_HEADER, memLevel=4, zdict=_known_text(run.run_id, lease_id))
    return _PACKED + packer.compress(run.SerializeToString()) + packer.flush()


def unpacked(record: bytes, run_id: str, lease_id: str) -> Run:
    if record.startswith(_PACKED):
        record = zlib.decompressobj(_NO_HEADER, _known_text(run_id, lease_id)).decompress(record[len(_PACKED) :])
    return Run.FromString(record)


def short_digest(digest: str) -> str:
    """Enough to tell two requests apart that have the same caller and the same request id."""
    return base64.b64encode(hashlib.sha256(digest.encode()).digest()[:_DIGEST_BYTES]).decode()


def _known_text(run_id: str, lease_id: str) -> bytes:
    """The row has both ids in columns of their own, so the record need only point at them."""
    return _COMMON_TEXT + f"{lease_id}{run_id}".encode()
