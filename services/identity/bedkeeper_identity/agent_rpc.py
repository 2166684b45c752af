"""AgentService, and the metric of absent agents."""

from prometheus_client import Metric

from bedkeeper.api.identity.v1 import agent_service_pb2 as api
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.contract.agents import agent_name
from bedkeeper.contract.brokers import lone_broker_id
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import NotFound
from bedkeeper_common import logs
from bedkeeper_common.arguments import checked_duration
from bedkeeper_common.callers import Caller, Service, Users, allow, not_available
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.metrics import gauge_by
from bedkeeper_common.paging import page_of
from bedkeeper_common.request_ids import once, request_key
from bedkeeper_identity import agent_rules as rules
from bedkeeper_identity import agents, issuing, trust

_CALL_AGENTS = (Service.DISPATCH, Service.GATEWAY_ADAPTER)
_READ_AGENTS = (*_CALL_AGENTS, Service.ORCHESTRATOR)


class AgentServicer:
    def __init__(self, database: Database) -> None:
        self._database = database

    @allow(Users.ADMINS)
    async def AddAgent(self, request: api.AddAgentRequest, caller: Caller) -> api.AddAgentResponse:
        name, digest = agent_name(request.name), rules.checked_digest(request.code_digest)
        lifetime = rules.DEFAULT_CODE_LIFETIME
        if request.HasField("code_lifetime"):
            lifetime = rules.checked_code_lifetime(checked_duration(request.code_lifetime, "join code's lifetime"))

        async def add(connection: Connection) -> api.AddAgentResponse:
            await agents.invite(connection, name, digest, lifetime)
            return api.AddAgentResponse(agent=await agents.get(connection, name))

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.AddAgentResponse, trust.changing(add))

    @allow(Users.WITHOUT_TOKEN)
    async def JoinAgent(self, request: api.JoinAgentRequest, _: Caller) -> api.JoinAgentResponse:
        code, secret = rules.digest_of(request.code_secret), rules.digest_of(request.agent_secret)
        endpoint, version = rules.checked_endpoint(request.endpoint), rules.checked_version(request.version)

        async def join(connection: Connection) -> api.Agent:
            return await agents.get(connection, await agents.join(connection, code, secret, endpoint, version))

        async with self._database.transaction() as connection:
            agent = await trust.changing(join)(connection)
        logs.info("agent_joined", agent=agent.name, agent_id=agent.agent_id, host=endpoint.host)
        return api.JoinAgentResponse(agent=agent)

    @allow(Users.WITHOUT_TOKEN, is_routine=True)
    async def AnnounceAgent(self, request: api.AnnounceAgentRequest, _: Caller) -> api.AnnounceAgentResponse:
        secret = rules.digest_of(request.agent_secret)
        endpoint, version = rules.checked_endpoint(request.endpoint), rules.checked_version(request.version)

        async def announce(connection: Connection, *, may_issue: bool = True) -> str:
            agent = await agents.announce(connection, secret, endpoint, version, is_serving=request.is_serving)
            info = await issuing.newest_valid_for(connection, agent.name, rules.TOKEN_LIFETIME / 2)
            if info is None and may_issue:
                info = await issuing.issue(connection, agent, rules.TOKEN_LIFETIME)
            return await issuing.signed(connection, info) if info else ""

        # Most announcements need no new token, and must not make every service fetch the trust again.
        async with self._database.transaction() as connection:
            token = await announce(connection, may_issue=False)
        if not token:
            async with self._database.transaction() as connection:
                token = await trust.changing(announce)(connection)
        return api.AnnounceAgentResponse(token=token)

    @allow(FEATURE_BEDS, services=_READ_AGENTS)
    async def GetAgent(self, request: api.GetAgentRequest, _: Caller) -> api.GetAgentResponse:
        name = agent_name(request.name)
        async with self._database.reading() as connection:
            return api.GetAgentResponse(agent=await agents.get(connection, name))

    @allow(Users.ADMINS, services=_READ_AGENTS, empty_if_denied=True)
    async def ListAgents(self, request: api.ListAgentsRequest, _: Caller) -> api.ListAgentsResponse:
        page = page_of(request.page_size, request.page_token, "absent agents" if request.only_absent else "agents")
        async with self._database.reading() as connection:
            found = await agents.listed(connection, page.cursor, page.size + 1, only_absent=request.only_absent)
        rows, token = page.cut(found, lambda agent: agent.name)
        return api.ListAgentsResponse(agents=rows, next_page_token=token)

    @allow(services=(Service.INVENTORY,), is_routine=True)
    async def GetAbsentAgents(self, _request: api.GetAbsentAgentsRequest, _: Caller) -> api.GetAbsentAgentsResponse:
        response = api.GetAbsentAgentsResponse()
        async with self._database.reading() as connection:
            for name, last_seen_at in (await agents.absent(connection)).items():
                response.last_seen_at[name].FromDatetime(last_seen_at)
        return response

    @allow(Users.ADMINS)
    async def RemoveAgent(self, request: api.RemoveAgentRequest, caller: Caller) -> api.RemoveAgentResponse:
        name = agent_name(request.name)

        async def remove(connection: Connection) -> api.RemoveAgentResponse:
            agent = await agents.get(connection, name)
            await agents.remove(connection, name, caller.name)
            return api.RemoveAgentResponse(agent=agent)

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.RemoveAgentResponse, trust.changing(remove))

    @allow(Users.ALL, services=_CALL_AGENTS)
    async def IssueTicket(self, request: api.IssueTicketRequest, caller: Caller) -> api.IssueTicketResponse:
        if not (caller.service or caller.is_admin or caller.user.features):
            raise not_available()
        if request.is_lone_broker:
            async with self._database.reading() as connection:
                broker_id = lone_broker_id(request.agent)
                ticket, lifetime = await issuing.ticket(connection, caller, broker_id, rules.TICKET_LIFETIME)
            return api.IssueTicketResponse(ticket=ticket, lifetime=to_duration(lifetime))
        name = agent_name(request.agent)
        async with self._database.reading() as connection:
            agent = await agents.get(connection, name)
            if agent.state == api.AGENT_STATE_INVITED:
                raise NotFound(
                    f"The agent {name} has not joined yet. On its host, run `bedkeeperd agent run --join CODE`."
                )
            ticket, lifetime = await issuing.ticket(connection, caller, agent.agent_id, rules.TICKET_LIFETIME)
        issued = api.IssueTicketResponse(ticket=ticket, agent=agent)
        issued.lifetime.FromTimedelta(lifetime)
        return issued


async def read_state(database: Database) -> list[Metric]:
    async with database.reading() as connection:
        joined = [agent for agent in await agents.listed(connection) if agent.state != api.AGENT_STATE_INVITED]
    absent = {agent.name: float(agent.state == api.AGENT_STATE_ABSENT) for agent in joined}
    return [gauge_by("bedkeeper_agent_absent", "1 if the agent has stopped or is silent.", "agent", absent)]
