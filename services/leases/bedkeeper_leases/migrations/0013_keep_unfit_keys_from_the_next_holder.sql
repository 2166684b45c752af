-- A replica that is still running finishes its change first.
SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0));

-- To be cleaned, or claimed by its lab host. That is usually over in seconds.
ALTER TYPE leases.grade ADD VALUE 'cleaning' AFTER 'free';
ALTER TYPE leases.grade ADD VALUE 'unhealthy' AFTER 'busy';
ALTER TYPE leases.event_kind ADD VALUE 'EVENT_KIND_UNHEALTHY';
ALTER TYPE leases.event_kind ADD VALUE 'EVENT_KIND_RETURNED';
ALTER TYPE leases.event_kind ADD VALUE 'EVENT_KIND_REPORTED';

-- A row for each key that a lab host looks after, or that a user has reported.
CREATE TABLE leases.conditions (
    key text COLLATE "C" CONSTRAINT one_condition_per_key PRIMARY KEY,
    -- The keys of a unit are healthy or unhealthy together.
    unit text COLLATE "C" NOT NULL,
    lab_host text,
    has_reset boolean NOT NULL DEFAULT false,
    -- Its lab host has shown that it can check it.
    is_checked boolean NOT NULL DEFAULT false,
    checked_at timestamptz,
    asked_at timestamptz,

    -- Set while it is to be cleaned. It is new for each lease's end, and is the id of the reset.
    lease_end uuid,
    cleaning_since timestamptz,
    owes_reset boolean NOT NULL DEFAULT false,

    claim_id uuid,
    claimed_by text,
    claimed_at timestamptz,
    -- Null for a claim with a reset.
    claim_until timestamptz,
    -- The lease_end when the claim began, and whether the claim is to reset this key.
    claimed_end uuid,
    claim_resets boolean NOT NULL DEFAULT false,

    -- A check can end the first of these. The other two take a person.
    failure text,
    reset_failure text,
    report jsonb,

    -- These three are the whole unit's. See leases.settle.
    unhealthy_because text,
    needs_maintainer boolean NOT NULL DEFAULT false,
    since timestamptz
);
CREATE INDEX conditions_by_unit ON leases.conditions (unit);
CREATE INDEX conditions_by_claim ON leases.conditions (claim_id) WHERE claim_id IS NOT NULL;
CREATE INDEX claims_by_due_time ON leases.conditions (claim_until) WHERE claim_until IS NOT NULL;
CREATE INDEX conditions_with_work ON leases.conditions (lab_host)
    WHERE lease_end IS NOT NULL OR asked_at IS NOT NULL OR unhealthy_because IS NOT NULL;
CREATE INDEX conditions_without_lab_host ON leases.conditions (key) WHERE lab_host IS NULL;

-- An ended lease's address, and each key of that lease whose device may still have it.
CREATE TABLE leases.set_aside (
    key text COLLATE "C" CONSTRAINT set_aside_for_a_condition REFERENCES leases.conditions,
    address_key text COLLATE "C",
    since timestamptz NOT NULL,
    CONSTRAINT one_row_per_key_and_address PRIMARY KEY (key, address_key)
);
CREATE INDEX set_aside_by_address ON leases.set_aside (address_key);

-- What those two tables come to, so that a grant or a release reads no other row. Both are null for a key in neither.
ALTER TABLE leases.keys ADD fitness leases.grade, ADD is_claimed boolean;
DROP INDEX leases.unavailable_keys, leases.unavailable_addresses;
CREATE INDEX unavailable_keys ON leases.keys (key)
    WHERE lease_id IS NOT NULL OR pins IS NOT NULL OR freezes IS NOT NULL OR fitness > 'free';
CREATE INDEX unavailable_addresses ON leases.keys (address)
    WHERE address IS NOT NULL AND (lease_id IS NOT NULL OR pins IS NOT NULL OR freezes IS NOT NULL OR fitness > 'free');

-- Of the units that the inventory last gave. Empty for none, and null while they are being changed.
ALTER TABLE leases.counters ADD units_digest text DEFAULT '';
