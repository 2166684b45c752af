-- Migration 0004 misses a real dump of an earlier schema: functions use the row type of leases.leases, so pg_dump creates
-- that table first. It does create these two in the order of their names, which is not the order of migration 0001. It
-- loads all rows of a table in one transaction, so a later row shows that the lab has run here since.
UPDATE leases.origin SET storage = 'a dump'
WHERE storage IS NULL
    AND 'leases.event_keys'::regclass::oid < 'leases.events'::regclass::oid
    AND (SELECT k.xmin::text FROM leases.event_keys k ORDER BY k.sequence LIMIT 1)
        IS NOT DISTINCT FROM (SELECT k.xmin::text FROM leases.event_keys k ORDER BY k.sequence DESC LIMIT 1);
