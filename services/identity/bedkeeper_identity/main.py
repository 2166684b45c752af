"""Wires the identity service together."""

from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from bedkeeper.api.identity.v1 import (
    agent_service_pb2,
    identity_service_pb2,
    notice_source_service_pb2,
    sign_in_service_pb2,
)
from bedkeeper_common import request_ids, server
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import repeat_chores
from bedkeeper_common.refusal_log import RefusalLog
from bedkeeper_common.settings import DatabaseSettings, ServerSettings
from bedkeeper_common.tasks import background
from bedkeeper_identity import agents, bootstrap, issuing, refusals, trust
from bedkeeper_identity.agent_rpc import AgentServicer, read_state
from bedkeeper_identity.notice_source import NoticeSource
from bedkeeper_identity.rpc import IdentityServicer
from bedkeeper_identity.sign_in.rpc import SignInServicer


class Settings(ServerSettings, DatabaseSettings):
    sign_in_file: Path | None = None


async def assemble(stack: AsyncExitStack, settings: Settings) -> server.App:
    database = await stack.enter_async_context(bootstrap.prepared(settings))
    authenticator = Authenticator(partial(trust.read, database), await trust.read(database, 0))
    await stack.enter_async_context(background(authenticator.keep_fresh()))
    # Requests first, since a repeated one is answered from its token's record.
    chores = partial(request_ids.delete_expired, database), partial(issuing.delete_expired, database)
    others = partial(agents.delete_ended, database), partial(refusals.delete_expired, database)
    await stack.enter_async_context(background(repeat_chores(*chores, *others)))
    listening = repeat_chores(partial(agents.note_listening, database), period=agents.LISTENING_PERIOD)
    await stack.enter_async_context(background(listening))
    servicer = IdentityServicer(database)
    refusal_log = RefusalLog(servicer.store_refusals)
    await stack.enter_async_context(background(refusal_log.send_forever()))
    sign_in = SignInServicer(database)
    if settings.sign_in_file:
        from bedkeeper_identity.sign_in.wiring import servicer_for

        sign_in = servicer_for(settings.sign_in_file, database, stack)
    servicers = {
        sign_in_service_pb2.DESCRIPTOR.services_by_name["SignInService"]: sign_in,
        identity_service_pb2.DESCRIPTOR.services_by_name["IdentityService"]: servicer,
        agent_service_pb2.DESCRIPTOR.services_by_name["AgentService"]: AgentServicer(database),
        notice_source_service_pb2.DESCRIPTOR.services_by_name["NoticeSourceService"]: NoticeSource(database),
    }
    return server.App(servicers, authenticator, read_state=partial(read_state, database), refusal_log=refusal_log)


def main() -> None:
    server.run(Service.IDENTITY, Settings, assemble)
