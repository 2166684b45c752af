"""The tools that talk to devices while the caller waits."""

import asyncio
import hashlib
import ipaddress
import json
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from bedkeeper_gateway.config import Config, Device
from bedkeeper_gateway.devices.access import DeviceAccess
from bedkeeper_gateway.devices.replies import Reply
from bedkeeper_gateway.devices.ssh import logged_in
from bedkeeper_gateway.journal.database import Database
from bedkeeper_gateway.server import arguments
from bedkeeper_gateway.server.auth import Caller
from bedkeeper_gateway.server.bed_lease import BedLease
from bedkeeper_gateway.server.host_checks import check, runner_checks
from bedkeeper_gateway.server.refusals import Answer, Refusal, Stage
from bedkeeper_gateway.tasks.bundles import require_allowed

_CONFIRM_WITHIN = timedelta(minutes=5)
_INIT_TIMEOUT = timedelta(minutes=5)
_INTERFACE = re.compile(r"[0-9a-fA-F]*[.:][0-9a-fA-F.:]+/\d{1,3}")


class DeviceTools:
    def __init__(self, config: Config, access: DeviceAccess, database: Database, lease: BedLease) -> None:
        self._config = config
        self._database = database
        self._lease = lease
        self._access = access
        self._reachable = [config.device(name) for name in access.reachable]
        # Until when each (confirmation, lease id) is good. A restart forgets them, which is the safe side.
        self._confirmations: dict[tuple[str, str], float] = {}

    async def probe(self, caller: Caller, asked: arguments.Probe) -> Answer:
        await asyncio.to_thread(self._lease.require, caller.subject, asked)
        self._access.require_served()
        device = self._probed(asked)
        self._access.require_probe_allowed(device.name, asked.command)
        require_allowed("The probe", [asked.command], self._config.forbidden)
        with self._lease.lock_bed():
            reply = await self._read(device, asked.command)
        flags = {"truncated": reply.is_truncated, "syntax_error": reply.is_error, "reached_device": True}
        return {"output": reply.output, "management_address": reply.address} | flags

    async def prepare(self, caller: Caller, asked: arguments.Prepare) -> Answer:
        async with self._locked_bed(caller, asked):
            found = await asyncio.gather(*(self._check(device, asked.device_build) for device in self._reachable))
        checks = [*await asyncio.to_thread(runner_checks, self._config), *found]
        return {"ready": all(each["ok"] for each in checks), "checks": checks, "device_count": len(self._reachable)}

    async def topology(self, caller: Caller, asked: arguments.Topology) -> Answer:
        addresses = {each.name: [*each.ipv4, *each.ipv6] for each in self._config.devices}
        await asyncio.to_thread(self._lease.require, caller.subject, asked)
        if asked.refresh:
            with self._lease.lock_bed():
                addresses |= await self._read_addresses()
        indexes = {device.name: index for index, device in enumerate(self._reachable)}
        devices = [
            {"name": each.name, "type": each.type, "_device_index": indexes.get(each.name)}
            | {f"ipv{n}": [str(address) for address in addresses[each.name] if address.version == n] for n in (4, 6)}
            for each in self._config.devices
        ]
        export = {"topology": {"devices": devices}, "services": [each.model_dump() for each in self._config.services]}
        return export | {"sha256": hashlib.sha256(json.dumps(export, sort_keys=True).encode()).hexdigest()}

    async def init(self, caller: Caller, asked: arguments.InitDevice) -> Answer:
        devices = [device for device in self._reachable if device.init]
        async with self._locked_bed(caller, asked):
            if asked.step == "prepare":
                confirmation = secrets.token_urlsafe(16)
                self._confirmations = {
                    (confirmation, asked.lease_id): time.monotonic() + _CONFIRM_WITHIN.total_seconds()
                }
                plan = [{"device": device.name, "commands": list(device.init)} for device in devices]
                return {"plan": plan, "confirmation": confirmation, "reached_device": False}
            if self._confirmations.pop((asked.confirmation, asked.lease_id), 0) < time.monotonic():
                raise Refusal(Stage.PRECHECK, "This confirmation is wrong, used or too old. Prepare again.")
            await asyncio.to_thread(self._audit_init, caller, [device.name for device in devices])
            outcomes = [await self._init(device) for device in devices]
        return {"devices": outcomes, "reached_device": any(each["reached_device"] for each in outcomes)}

    def _probed(self, asked: arguments.Probe) -> Device:
        if asked.device:
            if asked.device not in self._access.reachable:
                raise Refusal(Stage.PRECHECK, f"This gateway has no login for {asked.device}.")
            return self._config.device(asked.device)
        if asked.device_index >= len(self._reachable):
            raise Refusal(
                Stage.PRECHECK, f"device_index counts from 0, and {len(self._reachable)} devices have a login."
            )
        return self._reachable[asked.device_index]

    @asynccontextmanager
    async def _locked_bed(self, caller: Caller, asked: arguments.Leased) -> AsyncIterator[None]:
        await asyncio.to_thread(self._lease.require, caller.subject, asked)
        with self._lease.lock_bed():
            yield

    async def _read(self, device: Device, command: str) -> Reply:
        async with logged_in(device.name, await asyncio.to_thread(self._access.login, device.name)) as session:
            return await session.ask(command, timeout=self._config.probes.timeout)

    async def _check(self, device: Device, build: str) -> Answer:
        try:
            reply = await self._read(device, device.build_command)
        except Refusal as failure:
            return check(device.name, str(failure))
        if build and reply.is_error:
            return check(device.name, f"It rejected {device.build_command!r}. Check its build_command.")
        carries_it = re.search(rf"(?<![\w.-]){re.escape(build)}(?![\w.-])", reply.output, re.IGNORECASE)
        return check(device.name, f"It does not show {build}." if build and not carries_it else "")

    async def _read_addresses(self) -> dict[str, list[ipaddress.IPv4Interface | ipaddress.IPv6Interface]]:
        found: dict[str, list[ipaddress.IPv4Interface | ipaddress.IPv6Interface]] = {}
        for device in (each for each in self._reachable if each.address_command):
            try:
                reply = await self._read(device, device.address_command)
            except Refusal as failure:
                failure.reached_device |= bool(found)
                raise
            if reply.is_error or reply.is_truncated:
                raise Refusal(Stage.DEVICE, f"{device.name} did not list its addresses whole.", reached_device=True)
            found[device.name] = []
            for text in _INTERFACE.findall(reply.output):
                with suppress(ValueError):
                    found[device.name].append(ipaddress.ip_interface(text))
        return found

    async def _init(self, device: Device) -> Answer:
        outcome: Answer = {"device": device.name, "ok": False, "reached_device": False, "output": ""}
        try:
            async with logged_in(device.name, await asyncio.to_thread(self._access.login, device.name)) as session:
                outcome["reached_device"] = True
                for command in device.init:
                    reply = await session.ask(command, timeout=_INIT_TIMEOUT)
                    outcome["output"] += reply.output
                    if reply.is_error:
                        return outcome | {"error": f"It rejected: {command}"}
        except Refusal as failure:
            return outcome | {"error": str(failure)}
        return outcome | {"ok": True}

    def _audit_init(self, caller: Caller, devices: list[str]) -> None:
        with self._database.transaction() as transaction:
            transaction.audit("init_confirmed", subject=caller.subject, devices=devices)
