"""Has the lease service cover the keys that a manifest adds, before any booking can see that manifest."""

import asyncio
from datetime import UTC

from bedkeeper.api.leases.v1.lease_service_pb2 import CoverNewKeysRequest, ListKeysRequest, ListReservationsRequest
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.contract import keys
from bedkeeper.contract.lease_words import labels_of
from bedkeeper.contract.limits import MAX_KEYS_PAGE_SIZE, MAX_PAGE_SIZE
from bedkeeper.errors import Unavailable
from bedkeeper_common.callers import Caller
from bedkeeper_common.database import Connection
from bedkeeper_common.peers import Peer
from bedkeeper_inventory import store
from bedkeeper_inventory.lease_service_sync import before_commit
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.manifest.new_keys import cover_for
from bedkeeper_inventory.manifest.report import Report

_KEYS_SHOWN = 5


class NewKeyCoverer:
    def __init__(self, leases: Peer | None) -> None:
        self._leases = leases

    async def plan(self, before: Manifest, after: Manifest, caller: Caller) -> CoverNewKeysRequest:
        # Nothing new can take a key that the present manifest lacks, so this read needs no lock.
        in_use = [] if after.device_keys <= before.device_keys else await self._keys_in_use(caller)
        return await asyncio.to_thread(cover_for, before, after, in_use)

    async def warn_of_reservations(self, before: Manifest, after: Manifest, caller: Caller, report: Report) -> None:
        """A reservation does not follow its bed to a new name, since nothing proves that it is the same hardware."""
        if not (dropped := before.beds.keys() - after.beds.keys()):
            return
        leases, request = self._peer(), ListReservationsRequest(page_size=MAX_PAGE_SIZE)
        while report.takes_warnings:
            page = await leases.read(LeaseServiceStub(leases.channel).ListReservations, request, caller)
            for each in page.reservations:
                if lost := [bed for bed in labels_of(each) if keys.fold(bed) in dropped]:
                    report.warn(
                        "",
                        f"{each.holder} has reserved {', '.join(lost)} from "
                        f"{each.starts_at.ToDatetime(UTC):%Y-%m-%d %H:%M} UTC, and this manifest has no such bed.",
                        "A reservation by need moves to another match, but one by name cannot start. Tell its holder, "
                        f"or run `bedkeeper reservation cancel {each.reservation_id}`.",
                    )
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def apply(
        self, connection: Connection, cover: CoverNewKeysRequest, caller: Caller, report: Report
    ) -> list[str]:
        """The last step of the publish's transaction. Gives the keys covered, or raises if that cannot be done.

        Each booking reads the manifest again after its grant. While those reads wait here, a grant is either early
        enough to be covered, or is judged by the new manifest. If the commit fails, the marks only cover too much.
        """
        if not (cover.additions or cover.renamings or cover.network_moves or cover.renamed_beds):
            return []
        leases = self._peer()
        if not cover.dry_run:
            await store.block_readers(connection)
        with before_commit():
            covered = (await leases.change(LeaseServiceStub(leases.channel).CoverNewKeys, cover, caller)).covered_keys
        if covered:
            more = f" and {len(covered) - _KEYS_SHOWN:,} more" if len(covered) > _KEYS_SHOWN else ""
            listed = ", ".join(covered[:_KEYS_SHOWN]) + more
            report.warn(
                "",
                f"With this manifest, the leases, freezes or pins of the same hardware also cover {listed}.",
                "Nobody else can book that until they end.",
            )
        return list(covered)

    async def _keys_in_use(self, caller: Caller) -> list[str]:
        leases, request = self._peer(), ListKeysRequest(prefixes=keys.DEVICES, page_size=MAX_KEYS_PAGE_SIZE)
        found: list[str] = []
        while True:
            page = await leases.read(LeaseServiceStub(leases.channel).ListKeys, request, caller)
            found += [state.key for state in page.keys]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def _peer(self) -> Peer:
        if self._leases is None:
            raise Unavailable(
                "This manifest adds or moves devices, and only the lease service knows whether they are in use. "
                "Nothing was published. Set BEDKEEPER_LEASES_ADDRESS for the inventory service."
            )
        return self._leases
