CREATE TABLE identity.users (
    name text COLLATE "C" CONSTRAINT one_user_per_name PRIMARY KEY,
    -- Role and features hold the numbers of the proto enums.
    role int NOT NULL,
    features int[] NOT NULL,
    priority_ceiling bigint NOT NULL,
    revision bigint NOT NULL
);

CREATE TABLE identity.signing_keys (
    key_id text CONSTRAINT one_key_per_id PRIMARY KEY,
    private_key bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- What each token says. The token itself is not stored.
CREATE TABLE identity.tokens (
    token_id uuid CONSTRAINT one_token_per_id PRIMARY KEY,
    -- A user's name, or "service:<name>".
    subject text NOT NULL,
    service text,
    -- The encoded User, as it was when the token was issued.
    rights bytea NOT NULL,
    key_id text NOT NULL CONSTRAINT token_has_a_key REFERENCES identity.signing_keys,
    serial bigint GENERATED ALWAYS AS IDENTITY,
    issued_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    revoked_at timestamptz
);
CREATE INDEX tokens_by_subject ON identity.tokens (subject, serial);

CREATE TABLE identity.trust_version (
    singleton boolean DEFAULT true CONSTRAINT one_trust_version PRIMARY KEY CONSTRAINT version_is_single CHECK (singleton),
    version bigint NOT NULL
);
INSERT INTO identity.trust_version (version) VALUES (1);

CREATE TABLE identity.requests (
    caller text,
    request_id text,
    digest text NOT NULL,
    answer bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT one_answer_per_request PRIMARY KEY (caller, request_id)
);
