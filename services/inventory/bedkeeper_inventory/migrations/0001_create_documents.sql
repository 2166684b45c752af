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

-- What is known beside the manifest. Rows are only ever inserted, so the highest serial names a version of it all.
CREATE TABLE inventory.findings (
    serial bigint CONSTRAINT one_finding_per_serial PRIMARY KEY,
    -- 'build', 'addresses' or 'changing' of a bed's device, or 'certified' of an executor. Names are folded.
    kind text NOT NULL,
    subject text NOT NULL,
    device text NOT NULL,
    -- An encoded Observation. An executor that is certified has a value.
    observation bytea NOT NULL,
    found_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX findings_by_subject ON inventory.findings (kind, subject, device, serial DESC);

CREATE TABLE inventory.brokers (
    broker text CONSTRAINT one_address_per_broker PRIMARY KEY,
    address text NOT NULL
);
