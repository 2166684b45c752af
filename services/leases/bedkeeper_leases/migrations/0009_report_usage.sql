-- The time of the newest event that has been pruned. History is whole from then on.
ALTER TABLE leases.counters ADD pruned_until timestamptz;
-- That event has gone, and the next one is no older.
UPDATE leases.counters c
SET pruned_until = (SELECT e.at FROM leases.events e WHERE e.sequence > c.pruned_through ORDER BY e.sequence LIMIT 1)
WHERE c.pruned_through > 0;

-- Waits for a bed that ended with no grant, and so left no event.
CREATE TABLE leases.timeouts (
    at timestamptz NOT NULL,
    caller text NOT NULL,
    -- The name of the bed that was nearest to being free.
    label text NOT NULL
);
CREATE INDEX timeouts_by_time ON leases.timeouts (at);
