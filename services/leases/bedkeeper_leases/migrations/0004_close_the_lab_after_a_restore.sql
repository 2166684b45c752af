-- Where these records were last written. Empty until the first change. See leases.notice_restore.
CREATE TABLE leases.origin (
    singleton boolean DEFAULT true CONSTRAINT one_origin PRIMARY KEY CONSTRAINT origin_is_single CHECK (singleton),
    -- The cluster, the database and the table, of which a restore from a dump changes at least one.
    storage text,
    timeline text,
    -- The lab has declared that no standby can lack a commit.
    is_synchronous boolean NOT NULL DEFAULT false
);

-- It has a row while the lab is closed.
CREATE TABLE leases.closure (
    singleton boolean DEFAULT true CONSTRAINT one_closure PRIMARY KEY CONSTRAINT closure_is_single CHECK (singleton),
    reason text NOT NULL,
    closed_at timestamptz NOT NULL
);

CREATE TABLE leases.reopened_keys (
    key text COLLATE "C" CONSTRAINT one_row_per_reopened_key PRIMARY KEY
);

-- Earlier schemas stored no origin, so a dump of one is recognised by its marks. pg_dump creates tables in the order of
-- their names, and loads all rows of a table in one transaction. A later event shows that the lab has run here since.
INSERT INTO leases.origin (storage)
SELECT CASE
    WHEN 'leases.events'::regclass::oid < 'leases.leases'::regclass::oid
        AND (SELECT e.xmin::text FROM leases.events e ORDER BY e.sequence LIMIT 1)
            IS NOT DISTINCT FROM (SELECT e.xmin::text FROM leases.events e ORDER BY e.sequence DESC LIMIT 1)
    THEN 'a dump'
END;
