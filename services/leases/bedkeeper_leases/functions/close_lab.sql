-- After a restore or a failover the records may lack leases whose holders are still at work, so nothing is granted until
-- an admin has reopened it. The history of that is under the key 'lab'.

CREATE FUNCTION leases.present_origin(OUT storage text, OUT timeline text) LANGUAGE plpgsql AS $$
BEGIN
    storage := concat_ws(
        ' ', (pg_control_system()).system_identifier,
        (SELECT d.oid FROM pg_database d WHERE d.datname = current_database()), 'leases.leases'::regclass::oid
    );
    timeline := left(pg_walfile_name(pg_current_wal_lsn()), 8);
END $$;

-- Before every change, since a pool's connections move to a new server with no word to the service.
CREATE FUNCTION leases.notice_restore(now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    present record := leases.present_origin();
    stored leases.origin := (SELECT o FROM leases.origin o WHERE o.singleton);
BEGIN
    IF (stored.storage, stored.timeline) IS NOT DISTINCT FROM (present.storage, present.timeline) THEN
        RETURN;
    ELSIF stored.storage <> present.storage THEN
        PERFORM leases.close('the database was restored from a backup', now);
    ELSIF stored.timeline <> present.timeline AND NOT stored.is_synchronous THEN
        PERFORM leases.close('the database failed over, or was recovered to an earlier time', now);
    END IF;
    UPDATE leases.origin o SET storage = present.storage, timeline = present.timeline WHERE o.singleton;
END $$;

CREATE FUNCTION leases.has_moved() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    present record := leases.present_origin();
BEGIN
    RETURN (
        SELECT (o.storage, o.timeline) IS DISTINCT FROM (present.storage, present.timeline) FROM leases.origin o WHERE o.singleton
    );
END $$;

-- No row if the lab is open, or the key has been reopened.
CREATE FUNCTION leases.closure_at(wanted text) RETURNS SETOF leases.closure LANGUAGE sql STABLE AS $$
    SELECT c.* FROM leases.closure c
    WHERE c.singleton AND (SELECT true FROM leases.reopened_keys r WHERE r.key = wanted) IS NULL
$$;

CREATE FUNCTION leases.close(reason text, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM leases.closure;
    DELETE FROM leases.reopened_keys;
    INSERT INTO leases.closure (reason, closed_at) VALUES (reason, now);
    INSERT INTO leases.keys (key, token) VALUES ('lab', 0) ON CONFLICT DO NOTHING;
    PERFORM leases.record('EVENT_KIND_FROZEN', '{lab}', NULL, 'service:leases', reason, now);
    -- A grant that nobody has confirmed is not yet in use, and the lost records may have given its keys to another.
    PERFORM leases.finish(l, 'END_CAUSE_LAPSED', NULL, reason, now)
    FROM leases.leases l WHERE l.ended_at IS NULL AND l.confirm_by IS NOT NULL;
    PERFORM leases.drop_all_hints();
    RETURN '{}';
END $$;

CREATE FUNCTION leases.reopen(command leases.reopen_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    named text[] := command.keys;
    opened text[];
BEGIN
    IF NOT EXISTS (SELECT FROM leases.closure) THEN
        RETURN '{"was_closed": false}';
    END IF;
    -- The lost records may have had leases on any of them.
    opened := ARRAY(
        SELECT c.key FROM leases.conditions c, leases.closure_at(c.key) WHERE cardinality(named) = 0 OR c.key = ANY (named)
    );
    PERFORM leases.settle(leases.units_of(leases.owe_cleaning(opened, now)), sender.caller, now);
    IF cardinality(named) = 0 THEN
        DELETE FROM leases.closure;
        DELETE FROM leases.reopened_keys;
        PERFORM leases.drop_all_hints();
        named := '{lab}';
    ELSE
        INSERT INTO leases.reopened_keys SELECT unnest(named) ON CONFLICT DO NOTHING;
        INSERT INTO leases.keys (key, token) SELECT unnest(named), 0 ON CONFLICT DO NOTHING;
        PERFORM leases.drop_hints(named);
    END IF;
    PERFORM leases.record('EVENT_KIND_THAWED', named, NULL, sender.caller, 'reopened: ' || command.reason, now);
    RETURN '{"was_closed": true}';
END $$;
