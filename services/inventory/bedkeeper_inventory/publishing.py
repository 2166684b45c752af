"""Checks a document, and points its name at it."""

import asyncio
import hashlib
from dataclasses import dataclass, field
from datetime import timedelta

from bedkeeper.api.inventory.v1 import document_service_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.api.leases.v1.lease_service_pb2 import CoverNewKeysRequest
from bedkeeper.contract import import_formats
from bedkeeper.contract.keys import fold
from bedkeeper.errors import DocumentChanged, InvalidArgument, InvalidDocument
from bedkeeper_common import request_ids
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.digests import without
from bedkeeper_common.session_timeouts import set_local_idle_timeout
from bedkeeper_definitions.files import looks_like_definition, read_definition
from bedkeeper_inventory import store
from bedkeeper_inventory.catalog import Catalog, Snapshot
from bedkeeper_inventory.cover_new_keys import NewKeyCoverer
from bedkeeper_inventory.document_names import MANIFEST, POLICY, digest_start, document_name
from bedkeeper_inventory.gateway_targets import GatewayTargets
from bedkeeper_inventory.manifest import differences, trees
from bedkeeper_inventory.manifest.importing import import_bed, import_beds
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.manifest.reader import SCHEMA, read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.observations import THE_LAB, Kind, ObservationRecord
from bedkeeper_inventory.policy.model import Policy
from bedkeeper_inventory.policy.reader import SCHEMA as POLICY_SCHEMA
from bedkeeper_inventory.policy.reader import read_policy, warn_of_empty_teams
from bedkeeper_inventory.policy.sender import PolicySender
from bedkeeper_inventory.units import UnitSender

# Inside its transaction, a publish compares two manifests and calls the lease service.
_LONGEST_PAUSE = timedelta(minutes=5)
_TRIES = 20


@dataclass(frozen=True)
class Draft:
    name: str
    content: bytes
    report: Report
    manifest: Manifest | None = None
    # For a manifest: the digest of the one that it is compared with or was merged into. Empty for the first.
    replaces: str | None = None
    # What an import changes.
    changes: list[str] = field(default_factory=list)
    # For an executor's definition: whether it claims that results belong to their dispatch.
    is_certified: bool | None = None
    policy: Policy | None = None


class _ConcurrentPublish(Exception):
    """Another publish came between the reading of the present manifest and the commit."""


class Publisher:
    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        coverer: NewKeyCoverer,
        units: UnitSender,
        policies: PolicySender,
        authenticator: Authenticator,
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._coverer = coverer
        self._units = units
        self._policies = policies
        self._authenticator = authenticator
        self._targets = GatewayTargets()
        # Two large manifests at once would double the memory, and finish no sooner.
        self._publish_lock = asyncio.Lock()

    async def check(self, request: api.CheckDocumentRequest) -> Report:
        async with self._publish_lock:
            draft = await self._draft(request)
            if not draft.report.problems:
                present = await self._manifest_that_uses(draft)
                async with self._database.reading() as connection:
                    await self._check_targets(connection, draft, present)
            return draft.report

    async def publish(self, request: api.PublishDocumentRequest, caller: Caller) -> api.PublishDocumentResponse:
        trees.require_size(request.content)
        request_id = "" if request.dry_run else request.request_id
        key = request_ids.request_key(caller, request_id, without(request, "held_keys"))
        attempt = self._publish_with_retries(request, key, caller)
        return await request_ids.keeping_refusal(self._database, key, api.PublishDocumentResponse, attempt)

    async def _publish_with_retries(
        self, request: api.PublishDocumentRequest, key: request_ids.RequestKey, caller: Caller
    ) -> api.PublishDocumentResponse:
        async with self._publish_lock:
            # Before any check: an import that succeeded might not merge into the manifest as it is now.
            async with self._database.reading() as connection:
                if (earlier := await request_ids.earlier_answer(connection, self._database.schema, key)) is not None:
                    return api.PublishDocumentResponse.FromString(earlier)
            for _ in range(_TRIES):
                try:
                    return await self._publish(request, key, caller)
                except _ConcurrentPublish:
                    continue
        raise DocumentChanged("Others keep publishing the manifest. Nothing was published; try again.")

    async def _publish(
        self, request: api.PublishDocumentRequest, key: request_ids.RequestKey, caller: Caller
    ) -> api.PublishDocumentResponse:
        expected = digest_start(request.expected_digest) if request.expected_digest else None
        draft = await self._draft(request)
        if draft.report.problems:
            raise draft.report.refusal()
        warnings, cover = Report(), CoverNewKeysRequest()
        if draft.manifest and draft.replaces:
            before = (await self._catalog.snapshot(draft.replaces)).manifest
            cover = await self._coverer.plan(before, draft.manifest, caller)
            cover.dry_run = request.dry_run
            await asyncio.to_thread(differences.warn_of_held_keys, draft.manifest, request.held_keys, warnings)
            await self._coverer.warn_of_reservations(before, draft.manifest, caller, warnings)
        digest = hashlib.sha256(draft.content).hexdigest()
        present = await self._manifest_that_uses(draft)

        async def commit(connection: Connection) -> api.PublishDocumentResponse:
            await connection.execute(set_local_idle_timeout(_LONGEST_PAUSE))
            await store.lock(connection, draft.name)
            current = await store.find(connection, draft.name) or api.DocumentVersion()
            if expected and not current.digest.startswith(expected):
                now = f"is now {current.digest[:12]}, by {current.published_by}" if current.digest else "does not exist"
                raise DocumentChanged(f"doc:{draft.name} {now}. Read it, then publish again.", digest=current.digest)
            if draft.replaces not in (None, current.digest):
                raise _ConcurrentPublish
            await self._require_own_gateways(connection, draft, present)
            version = api.DocumentVersion(
                name=draft.name, digest=digest, size=len(draft.content), published_by=key.caller
            )
            if digest == current.digest:
                version = current
            elif not request.dry_run:
                version = await store.add(connection, version, draft.content)
                if draft.manifest:
                    await self._units.add(draft.manifest, current.digest)
                await self._add_observations(connection, draft, digest, current.digest)
            await self._cover(connection, draft, cover, caller, warnings)
            await self._apply_policy(connection, draft, present, dry_run=request.dry_run)
            return api.PublishDocumentResponse(
                version=version,
                previous_digest=current.digest,
                warnings=warnings.warnings + draft.report.warnings,
                changes=draft.changes,
            )

        answer = await request_ids.once(self._database, key, api.PublishDocumentResponse, commit)
        if draft.manifest and not request.dry_run:
            await self._catalog.remember(digest, draft.manifest)
            await self._units.follow()
        return answer

    async def _cover(
        self, connection: Connection, draft: Draft, cover: CoverNewKeysRequest, caller: Caller, warnings: Report
    ) -> None:
        covered = await self._coverer.apply(connection, cover, caller, warnings)
        if draft.manifest and cover.network_moves:
            await asyncio.to_thread(differences.warn_of_held_keys, draft.manifest, covered, warnings)

    async def _apply_policy(
        self, connection: Connection, draft: Draft, present: Snapshot | None, *, dry_run: bool
    ) -> None:
        """A new manifest moves beds between pools, so its beds are closed before any booking can see them."""
        if dry_run:
            return
        if draft.policy:
            if draft.policy != await store.policy(connection):
                record = ObservationRecord(Kind.POLICY, *THE_LAB, Observation(values=[draft.policy.encoded()]))
                await store.add_observations(connection, [record])
            await self._policies.send(draft.policy, present.manifest if present else None)
        elif draft.manifest and (policy := await store.policy(connection)).pools:
            await self._policies.send(policy, draft.manifest)

    async def _manifest_that_uses(self, draft: Draft) -> Snapshot | None:
        """The present manifest, if there is one and the draft is a definition or a policy."""
        digest = (await self._catalog.present())[0] if draft.is_certified is not None or draft.policy else ""
        return await self._catalog.snapshot(digest) if digest else None

    async def _require_own_gateways(self, connection: Connection, draft: Draft, present: Snapshot | None) -> None:
        if draft.is_certified is not None or draft.policy:
            # So that no other definition, and no manifest, is published between the check and the commit.
            await store.lock(connection, MANIFEST)
            if await store.current_digest(connection, MANIFEST) != (present.digest if present else ""):
                raise _ConcurrentPublish
        await self._check_targets(connection, draft, present)
        if draft.report.problems:
            raise draft.report.refusal()

    async def _check_targets(self, connection: Connection, draft: Draft, present: Snapshot | None) -> None:
        if draft.manifest:
            await self._targets.check(connection, draft.manifest, draft.report)
        elif present and not draft.policy:
            await self._targets.check(
                connection, present.manifest, draft.report, name=draft.name, content=draft.content
            )

    async def _add_observations(self, connection: Connection, draft: Draft, digest: str, previous_digest: str) -> None:
        if draft.manifest and previous_digest:
            await self._catalog.note_publish(connection, previous_digest, draft.manifest)
        if draft.is_certified is not None:
            claim = Observation(values=[digest] if draft.is_certified else [])
            await store.add_observations(connection, [ObservationRecord(Kind.CERTIFIED, draft.name, "", claim)])

    async def _draft(self, request: api.PublishDocumentRequest | api.CheckDocumentRequest) -> Draft:
        name, content, report = document_name(request.name), request.content, Report()
        trees.require_size(content)
        if (request.import_bed or request.merge) and name != MANIFEST:
            raise InvalidArgument(f"A bed is imported into the manifest, whose name is {MANIFEST}, not {name}.")
        if request.merge:
            if request.import_bed:
                raise InvalidArgument("Give import_bed for a gateway's export, or merge for several beds, not both.")
            return await self._merge(content, report)
        if name == MANIFEST and (found := await asyncio.to_thread(import_formats.format_for_import, content)):
            report.error("", *import_formats.advice(found))
            return Draft(name, content, report)
        if request.import_bed:
            return await self._import(content, request.import_bed, report)
        if name == MANIFEST:
            report.predates_networks = await self._catalog.predates_networks(hashlib.sha256(content).hexdigest())
            manifest = await asyncio.to_thread(read_manifest, content, report)
            return Draft(name, content, report, manifest, (await self._catalog.present())[0])
        return await self._other_draft(name, content, report)

    async def _other_draft(self, name: str, content: bytes, report: Report) -> Draft:
        if name == POLICY:
            digest = (await self._catalog.present())[0]
            index = (await self._catalog.snapshot(digest)).index.conditions if digest else None
            policy = await asyncio.to_thread(read_policy, content, index, report)
            if not report.problems:
                await self._authenticator.refresh()
                teams = {team for each in self._authenticator.teams_by_user().values() for team in each}
                await asyncio.to_thread(warn_of_empty_teams, policy, teams, report)
            return Draft(name, content, report, policy=policy)
        if looks_like_definition(content):
            return await asyncio.to_thread(_definition_draft, name, content)
        if SCHEMA.encode() in content:
            report.warn(
                "", f"This looks like a manifest, but beds are read from doc:{MANIFEST} only.", "Check the name."
            )
        if POLICY_SCHEMA.encode() in content:
            report.warn("", f"This looks like a policy, but only doc:{POLICY} takes effect.", "Check the name.")
        return Draft(name, content, report)

    async def _stored_manifest(self) -> tuple[str, bytes | None]:
        async with self._database.reading() as connection:
            digest = await store.current_digest(connection, MANIFEST)
            return digest, await store.content(connection, digest)

    async def _merge(self, beds: bytes, report: Report) -> Draft:
        digest, current = await self._stored_manifest()
        previous = (await self._catalog.snapshot(digest)).manifest if digest else Manifest({}, ())
        content, manifest, changes = await asyncio.to_thread(import_beds, beds, current, previous, report)
        return Draft(MANIFEST, content, report, manifest, digest, changes)

    async def _import(self, export: bytes, bed: str, report: Report) -> Draft:
        digest, current = await self._stored_manifest()
        content, manifest = await asyncio.to_thread(import_bed, export, bed, current, report)
        if report.problems:
            return Draft(MANIFEST, content, report)
        if await self._catalog.predates_networks(merged := hashlib.sha256(content).hexdigest()):
            manifest = (await self._catalog.snapshot(merged)).manifest
        before = (await self._catalog.snapshot(digest)).manifest.beds.get(fold(bed)) if digest else None
        return Draft(MANIFEST, content, report, manifest, digest, differences.changes(before, manifest.bed(bed)))


def _definition_draft(name: str, content: bytes) -> Draft:
    report = Report()
    try:
        definition = read_definition(content)
    except InvalidDocument as error:
        for violation in error.violations:
            report.error(violation.pointer, violation.description, "")
        return Draft(name, content, report)
    return Draft(name, content, report, is_certified="results_belong" in definition.premises)
