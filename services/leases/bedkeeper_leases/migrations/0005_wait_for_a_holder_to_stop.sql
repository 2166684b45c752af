ALTER TABLE leases.leases
    -- Set while the keys of an ended lease are pinned until its process has stopped. See leases.end_running.
    ADD COLUMN stop_by timestamptz,
    -- The last freeze of a key while this lease held it.
    ADD COLUMN last_freeze jsonb;
CREATE INDEX stopping_leases ON leases.leases (stop_by) WHERE stop_by IS NOT NULL;
