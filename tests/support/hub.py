"""Real services on loopback in the test's own event loop, for tests that need no process to die."""

import importlib
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from unittest.mock import patch

import asyncpg
import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass

from bedkeeper.api.adapter.v1 import adapter_service_pb2  # noqa: F401 (fills the descriptor pool)
from bedkeeper.api.dispatch.v1 import dispatch_service_pb2  # noqa: F401 (fills the descriptor pool)
from bedkeeper.api.identity.v1 import agent_service_pb2, sign_in_service_pb2  # noqa: F401 (fills the descriptor pool)
from bedkeeper.api.identity.v1 import identity_service_pb2 as identity_api
from bedkeeper.api.inventory.v1 import (  # noqa: F401 (fills the descriptor pool)
    assignment_service_pb2,
    bed_service_pb2,
    document_service_pb2,
)
from bedkeeper.api.orchestrator.v1 import (  # noqa: F401 (the same)
    lab_host_service_pb2,
    notice_service_pb2,
    orchestrator_service_pb2,
)
from bedkeeper.contract.statuses import ACT_FOR, from_rpc_error
from bedkeeper.transport.channels import Transport
from bedkeeper_common import server
from bedkeeper_common.callers import ON_BEHALF_OF, Service
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_identity import agents, bootstrap

# The attribute of an Actor, the service that answers, and its name in the protos.
APIS = {
    "identity": (Service.IDENTITY, "bedkeeper.api.identity.v1.IdentityService"),
    "agents": (Service.IDENTITY, "bedkeeper.api.identity.v1.AgentService"),
    "sign_in": (Service.IDENTITY, "bedkeeper.api.identity.v1.SignInService"),
    "documents": (Service.INVENTORY, "bedkeeper.api.inventory.v1.DocumentService"),
    "beds": (Service.INVENTORY, "bedkeeper.api.inventory.v1.BedService"),
    "instruments": (Service.INVENTORY, "bedkeeper.api.inventory.v1.InstrumentService"),
    "assignments": (Service.INVENTORY, "bedkeeper.api.inventory.v1.AssignmentService"),
    "leases": (Service.LEASES, "bedkeeper.api.leases.v1.LeaseService"),
    "orchestrator": (Service.ORCHESTRATOR, "bedkeeper.api.orchestrator.v1.OrchestratorService"),
    "notices": (Service.ORCHESTRATOR, "bedkeeper.api.orchestrator.v1.NoticeService"),
    "lab_host": (Service.ORCHESTRATOR, "bedkeeper.api.orchestrator.v1.LabHostService"),
    "dispatch": (Service.DISPATCH, "bedkeeper.api.dispatch.v1.DispatchService"),
    "adapter": (Service.GATEWAY_ADAPTER, "bedkeeper.api.adapter.v1.AdapterService"),
}


class Api:
    """Calls an RPC with a request, or with its fields as keywords, and raises the client's exception for a failure.

    A streaming RPC gives an async iterator.
    """

    def __init__(self, channel, name, metadata):
        self._channel = channel
        self._service = descriptor_pool.Default().FindServiceByName(name)
        self._metadata = metadata

    def __getattr__(self, name):
        method = self._service.methods_by_name[name]
        request_type, response_type = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        make = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        rpc = make(f"/{self._service.full_name}/{name}", request_type.SerializeToString, response_type.FromString)

        async def unary(request=None, **fields):
            try:
                return await rpc(request or request_type(**fields), metadata=self._metadata, timeout=120)
            except grpc.RpcError as failure:
                raise from_rpc_error(failure, peer=name, changes=True) from None

        async def stream(request=None, **fields):
            call = rpc(request or request_type(**fields), metadata=self._metadata)
            try:
                async for response in call:
                    yield response
            except grpc.RpcError as failure:
                raise from_rpc_error(failure, peer=name, changes=True) from None
            finally:
                call.cancel()

        return stream if method.server_streaming else unary


@dataclass
class Actor:
    """Someone with a token: `await actor.leases.GetLease(lease_id=...)`. See APIS for the attributes."""

    channels: dict
    token: str
    user: identity_api.User | None = None
    acts_for_user: bool = False
    act_for: str | None = None

    def as_person(self, name):
        return replace(self, act_for=name)

    def __getattr__(self, attribute):
        if attribute not in APIS:
            raise AttributeError(attribute)
        service, name = APIS[attribute]
        metadata = [("authorization", f"Bearer {self.token}")] if self.token else []
        if self.acts_for_user:
            metadata.append((ON_BEHALF_OF, self.user.SerializeToString()))
        if self.act_for is not None:
            metadata.append((ACT_FOR, self.act_for))
        return Api(self.channels[service], name, metadata)


class Hub:
    def __init__(self, stack, database_url):
        self.database_url = database_url
        self.addresses = {}
        self.apps = {}
        self.channels = {}
        self._stack = stack
        self._database = DatabaseSettings(database_url=database_url)
        self._service_tokens = {}

    async def start(self, service, **settings):
        """Start a service, or one more replica of it, and give its address. Actors go on calling the first."""
        main = importlib.import_module(f"bedkeeper_{service.name.lower()}.main")
        # Dispatch starts before the orchestrator, and calls it only for a job that needs another lease.
        known = {"orchestrator_address": "127.0.0.1:0"}
        known |= {f"{name.name.lower()}_address": address for name, address in self.addresses.items()}
        known |= {"database_url": self.database_url, "listen": "127.0.0.1:0"}
        known |= {"service_token": await self._service_token(service)} | settings
        parsed = main.Settings(**{name: value for name, value in known.items() if name in main.Settings.model_fields})
        app = await main.assemble(self._stack, parsed)
        address = f"127.0.0.1:{await self._stack.enter_async_context(server.serving(app, parsed))}"
        if service not in self.addresses:
            self.addresses[service], self.apps[service] = address, app
            self.channels[service] = await self.connect(address)
        return address

    def servicer(self, service, name):
        [found] = [each for api, each in self.apps[service].servicers.items() if api.name == name]
        return found

    async def connect(self, address):
        """A connection of its own."""
        return await self._stack.enter_async_context(Transport().aio_channel(address))

    async def add_user(self, name, *, admin=False, features=None):
        created = await self.admin.identity.CreateUser(
            name=name,
            role=identity_api.ROLE_ADMIN if admin else identity_api.ROLE_USER,
            assignment=None if features is None else identity_api.Assignment(features=features),
        )
        return Actor(self.channels, created.token, created.user)

    async def service(self, service, acting_for=None):
        """An actor with a service's token, on its own or acting for another actor."""
        token = await self._service_token(service)
        return Actor(self.channels, token, acting_for and acting_for.user, acts_for_user=acting_for is not None)

    def with_token(self, token):
        return Actor(self.channels, token)

    async def refresh_trust(self):
        """Have each service poll identity now."""
        for app in self.apps.values():
            await app.authenticator.refresh()

    async def sql(self):
        """A database connection of its own."""
        connection = await asyncpg.connect(self.database_url)
        self._stack.push_async_callback(connection.close)
        return connection

    async def _service_token(self, service):
        if service not in self._service_tokens:
            self._service_tokens[service] = await bootstrap.service_token(self._database, service)
        return self._service_tokens[service]


@asynccontextmanager
async def running_hub(database_url, *services, misses_silent_agents=False, **settings):
    """Identity and then the named services. Each takes those of the keyword settings that it knows."""
    async with AsyncExitStack() as stack:
        # A test that speaks for an agent announces it once, and may then be as slow as its machine.
        if not misses_silent_agents:
            stack.enter_context(patch.object(agents, "ABSENT_AFTER", timedelta(days=1)))
        hub = Hub(stack, database_url)
        token = await bootstrap.admin_token(hub._database)
        hub.admin = Actor(hub.channels, token, identity_api.User(name="admin", role=identity_api.ROLE_ADMIN))
        for service in (Service.IDENTITY, *services):
            await hub.start(service, **settings)
        yield hub
