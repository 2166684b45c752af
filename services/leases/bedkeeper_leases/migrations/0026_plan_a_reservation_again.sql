-- A replica that is still running finishes its change first.
SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0));

ALTER TABLE leases.reservations
    -- No pool keeps its holder out.
    ADD is_admin boolean NOT NULL DEFAULT false,
    -- A policy or a manifest has put its keys in question, or it has given them up.
    ADD needs_plan boolean NOT NULL DEFAULT false;
CREATE INDEX reservations_that_need_a_plan ON leases.reservations (starts_at, reservation_id) WHERE needs_plan;
CREATE INDEX moved_reservations ON leases.reservations (starts_at) WHERE closed_at IS NULL AND moved_from IS NOT NULL;
