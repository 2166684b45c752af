-- A maintenance lease holds a renamed device under both names. Only the new one keeps the next holder out.
CREATE TABLE leases.old_names (
    lease_id uuid NOT NULL,
    key text NOT NULL,
    new_keys text[] NOT NULL,
    CONSTRAINT one_renaming_per_key PRIMARY KEY (lease_id, key)
);

-- Keys that had a reset, and that no lab host looks after now. One that comes back is reset unless it is known to be clean.
CREATE TABLE leases.left_keys (
    key text CONSTRAINT one_row_per_left_key PRIMARY KEY,
    -- Its token when it left, if it was clean then.
    clean_token bigint
);
