-- One row for each join code, which becomes the agent that uses it. Neither secret is stored, only its SHA-256.
CREATE TABLE identity.agents (
    agent_id uuid CONSTRAINT one_agent_per_id PRIMARY KEY,
    name text COLLATE "C" NOT NULL,
    code_digest bytea NOT NULL CONSTRAINT one_agent_per_code UNIQUE,
    code_expires_at timestamptz NOT NULL,
    secret_digest bytea CONSTRAINT one_agent_per_secret UNIQUE,
    joined_at timestamptz,
    -- The encoded AgentEndpoint.
    endpoint bytea,
    version text,
    last_seen_at timestamptz,
    is_serving boolean NOT NULL DEFAULT false,
    ended_at timestamptz,
    -- For the agent to tell its operator.
    end_reason text,
    CONSTRAINT joining_sets_the_secret CHECK ((joined_at IS NULL) = (secret_digest IS NULL)),
    CONSTRAINT an_end_has_a_reason CHECK ((ended_at IS NULL) = (end_reason IS NULL))
);
CREATE UNIQUE INDEX one_agent_and_one_code_per_name ON identity.agents (name, (joined_at IS NULL)) WHERE ended_at IS NULL;

-- Set for an agent's token, whose subject is "agent:<name>".
ALTER TABLE identity.tokens ADD COLUMN agent_id uuid;
