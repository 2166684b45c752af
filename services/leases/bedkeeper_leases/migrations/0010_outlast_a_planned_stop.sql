-- Who sends a lease's numbered heartbeats, and the highest number so far. Only such a lease outlasts a planned stop.
ALTER TABLE leases.leases ADD renewer uuid, ADD beat_number bigint;

-- When a replica last began to stop. Null if none has.
CREATE TABLE leases.planned_stop (
    singleton boolean DEFAULT true CONSTRAINT one_planned_stop PRIMARY KEY CONSTRAINT stop_is_single CHECK (singleton),
    began_at timestamptz
);
INSERT INTO leases.planned_stop DEFAULT VALUES;
