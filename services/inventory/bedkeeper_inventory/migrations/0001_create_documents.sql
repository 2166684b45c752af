CREATE TABLE inventory.contents (
    digest text CONSTRAINT one_content_per_digest PRIMARY KEY,
    content bytea NOT NULL,
    CONSTRAINT digest_names_its_content CHECK (digest = encode(sha256(content), 'hex'))
);

-- A name points at its highest version.
CREATE TABLE inventory.versions (
    name text COLLATE "C",
    version bigint,
    digest text NOT NULL CONSTRAINT version_has_content REFERENCES inventory.contents,
    size bigint NOT NULL,
    published_by text NOT NULL,
    published_at timestamptz NOT NULL,
    CONSTRAINT one_row_per_version PRIMARY KEY (name, version)
);

CREATE TABLE inventory.requests (
    caller text,
    request_id text,
    digest text NOT NULL,
    answer bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT one_answer_per_request PRIMARY KEY (caller, request_id)
);

CREATE TABLE inventory.trust (
    singleton boolean DEFAULT true CONSTRAINT one_trust_snapshot PRIMARY KEY CONSTRAINT trust_is_single CHECK (singleton),
    snapshot bytea NOT NULL
);
