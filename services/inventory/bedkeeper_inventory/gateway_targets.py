"""Finds beds whose executors are different documents, and yet name one gateway."""

import asyncio
import posixpath
import re
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from cachetools import LRUCache

from bedkeeper.contract.instrument_resources import normalised_host
from bedkeeper.contract.limits import MAX_BEDS
from bedkeeper.errors import InvalidArgument, InvalidDocument
from bedkeeper_common.database import Connection
from bedkeeper_definitions.files import looks_like_definition, tree_of
from bedkeeper_inventory import store
from bedkeeper_inventory.document_names import split_reference
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.manifest.report import Report

_DEFAULT_PORTS = {"http": 80, "https": 443}


class GatewayTargets:
    def __init__(self) -> None:
        self._by_digest: LRUCache[str, str] = LRUCache(2 * MAX_BEDS)

    async def check(
        self, connection: Connection, manifest: Manifest, report: Report, *, name: str = "", content: bytes = b""
    ) -> None:
        """With a definition's `name`, reports only the conflicts that its new `content` would be in."""
        references: dict[str, tuple[str, str]] = {}
        for bed in manifest.beds.values():
            with suppress(InvalidArgument):  # It names no document, so no job reaches anything.
                references[bed.name] = split_reference(bed.executor)
        changed = [bed for bed, reference in references.items() if reference == (name, "")]
        if name and not changed:
            return
        digests = await store.find_digests(connection, list(references.values()))
        targets = {bed: await self._target(connection, digest) for bed, digest in zip(references, digests, strict=True)}
        targets |= dict.fromkeys(changed, await asyncio.to_thread(_target_in, content))
        first_beds: dict[str, str] = {}
        for bed_name, target in targets.items():
            other = first_beds.setdefault(target, bed_name)
            if target and other != bed_name and (not name or bed_name in changed or other in changed):
                report.error(
                    "/target" if name else "",
                    f"The beds {other} and {bed_name} would have the same gateway, since doc:{references[other][0]} "
                    f"and doc:{references[bed_name][0]} have one target.",
                    "Correct a target, or remove `executor` from the bed that the gateway does not serve.",
                )

    async def _target(self, connection: Connection, digest: str) -> str:
        if digest not in self._by_digest:
            self._by_digest[digest] = await asyncio.to_thread(
                _target_in, await store.content(connection, digest) or b""
            )
        return self._by_digest[digest]


def _target_in(content: bytes) -> str:
    """Equal for two spellings of one URL. Empty if the document is no definition."""
    with suppress(InvalidDocument):
        tree = tree_of(content) if looks_like_definition(content) else None
        if isinstance(tree, dict) and isinstance(target := tree.get("target"), str):
            return _normalised_url(target.strip())
    return ""


def _normalised_url(typed: str) -> str:
    try:
        url = urlsplit(typed)
        port = url.port or _DEFAULT_PORTS.get(url.scheme)
    except ValueError:  # A secret stands for its host or its port.
        return typed
    path = posixpath.normpath(re.sub("/+", "/", f"/{unquote(url.path)}"))
    return f"{normalised_host(url.hostname or '')} {port} {path} {url.query}"
