-- A replica that is still running finishes its change first.
SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0));

-- A reservation needs the key before this asker would be done with it.
ALTER TYPE leases.grade ADD VALUE 'reserved' AFTER 'busy';
CREATE TYPE leases.reservation_state AS ENUM (
    'RESERVATION_STATE_PENDING', 'RESERVATION_STATE_STARTED', 'RESERVATION_STATE_CANCELLED', 'RESERVATION_STATE_MISSED'
);

CREATE TABLE leases.reservations (
    reservation_id uuid CONSTRAINT one_reservation_per_id PRIMARY KEY,
    -- The sequence of the next event when it was made. Leases with a lower serial were there before it.
    serial bigint NOT NULL,
    version bigint NOT NULL DEFAULT 1,
    holder text NOT NULL,
    acted_by text,
    label text NOT NULL,
    keys text[] COLLATE "C" NOT NULL,
    parts jsonb,
    purpose leases.purpose NOT NULL,
    note text NOT NULL,
    station text NOT NULL,
    -- The orchestrator's, in base64.
    start_order text NOT NULL,
    starts_at timestamptz NOT NULL,
    ends_at timestamptz NOT NULL CONSTRAINT reservation_ends_after_its_start CHECK (ends_at > starts_at),
    cleanup interval NOT NULL,
    created_at timestamptz NOT NULL,
    state leases.reservation_state NOT NULL DEFAULT 'RESERVATION_STATE_PENDING',
    late_reason text,
    lease_id uuid,
    run_id text,
    moved_from text[],
    closed_at timestamptz,
    cancelled_by text,
    CONSTRAINT closing_matches_state CHECK ((state = 'RESERVATION_STATE_PENDING') = (closed_at IS NULL))
);
CREATE INDEX pending_reservations_by_start ON leases.reservations (starts_at, reservation_id) WHERE closed_at IS NULL;
CREATE INDEX pending_reservations_by_end ON leases.reservations (ends_at) WHERE closed_at IS NULL;
CREATE INDEX pending_reservations_by_holder ON leases.reservations (holder) WHERE closed_at IS NULL;

-- A row for each key of each pending reservation.
CREATE TABLE leases.reserved_keys (
    key text COLLATE "C",
    -- The start, less the time to clean the key if a lab host looks after it.
    needed_from timestamptz,
    ends_at timestamptz NOT NULL,
    reservation_id uuid NOT NULL CONSTRAINT reserved_key_has_a_reservation REFERENCES leases.reservations,
    CONSTRAINT one_reservation_per_key_and_start PRIMARY KEY (key, needed_from) DEFERRABLE
);
CREATE INDEX reserved_keys_by_reservation ON leases.reserved_keys (reservation_id);

ALTER TABLE leases.leases ADD reservation_id uuid, ADD must_end_by timestamptz;
CREATE UNIQUE INDEX one_lease_per_reservation ON leases.leases (reservation_id)
    WHERE reservation_id IS NOT NULL AND (ended_at IS NULL OR confirm_by IS NULL);

-- A hint: whoever needs the alternative past this time runs into a reservation.
ALTER TABLE leases.alternatives ADD gap_ends_at timestamptz;
CREATE INDEX alternatives_by_gap ON leases.alternatives (list_id, gap_ends_at) WHERE gap_ends_at IS NOT NULL;
-- From then on its first waiter no longer fits before a reservation of the keys that it has earmarked.
ALTER TABLE leases.lines ADD fits_until timestamptz;
CREATE INDEX lines_by_fit ON leases.lines (fits_until) WHERE fits_until IS NOT NULL;
-- What is most in that waiter's way is a reservation.
ALTER TABLE leases.lines ADD is_too_long boolean;
