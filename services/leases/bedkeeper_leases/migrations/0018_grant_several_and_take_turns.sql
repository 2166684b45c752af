-- A replica that is still running finishes its change first.
SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0));

-- How many of its alternatives one lease takes.
ALTER TABLE leases.lists ADD wanted int NOT NULL DEFAULT 1;
-- The label and the keys of each, as they were granted. Null for a lease of one.
ALTER TABLE leases.leases ADD parts jsonb;

-- When each label was last given back, as the sequence of an event. Labels are in lower case.
CREATE TABLE leases.label_uses (
    label text COLLATE "C" CONSTRAINT one_row_per_label PRIMARY KEY,
    last_use bigint NOT NULL
);
-- Only the order matters, and there have been more events than labels.
INSERT INTO leases.label_uses
SELECT lower(l.label), row_number() OVER (ORDER BY max(l.ended_at)) FROM leases.leases l
WHERE l.ended_at IS NOT NULL AND l.confirm_by IS NULL AND l.label <> '' AND NOT starts_with(l.keys[1], 'lock/')
GROUP BY lower(l.label);

-- Equal alternatives share a tier. `last_use` is a copy that may be too old, and is null for one that ties with none.
ALTER TABLE leases.alternatives ADD tier int NOT NULL DEFAULT 0, ADD last_use bigint;
DROP INDEX leases.alternatives_by_hint;
CREATE INDEX alternatives_by_hint ON leases.alternatives (list_id, grade, free_at, lacks_named_keys, tier, last_use, preference);
