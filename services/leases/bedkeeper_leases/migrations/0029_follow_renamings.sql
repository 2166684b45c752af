-- A lease that holds renamed hardware under both names. Any of the new keys may be any of the old.
CREATE TABLE leases.renamings (
    lease_id uuid NOT NULL,
    old_keys text[] NOT NULL,
    new_keys text[] NOT NULL
);
CREATE INDEX renamings_by_lease ON leases.renamings (lease_id);
INSERT INTO leases.renamings SELECT o.lease_id, ARRAY[o.key], o.new_keys FROM leases.old_names o;
DROP TABLE leases.old_names;
