-- Forgets what only served a request or a wait, in small steps. cleaner.py finds what is due, without the lock.

CREATE FUNCTION leases.forget_waiters(now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM leases.waiters w WHERE w.ticket = ANY (ARRAY(
        SELECT old.ticket FROM leases.waiters old
        WHERE NOT old.in_line AND old.offered IS NULL AND old.deadline < now - interval '1 hour' LIMIT 500
    ));
    RETURN jsonb_build_object('has_more', FOUND);
END $$;

CREATE FUNCTION leases.forget_list(command leases.forget_list_command) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT int := 1000;
BEGIN
    -- First its digest, so that nobody is given a part of it.
    UPDATE leases.lists l SET digest = 'forgotten ' || l.list_id, stored_at = '-infinity'
    WHERE l.list_id = command.list_id AND NOT EXISTS (SELECT FROM leases.waiters w WHERE w.list_id = l.list_id);
    IF NOT FOUND THEN
        RETURN '{"has_more": false}';
    END IF;
    DELETE FROM leases.hint_keys h
    WHERE h.ctid = ANY (ARRAY(SELECT n.ctid FROM leases.hint_keys n WHERE n.list_id = command.list_id LIMIT most));
    IF NOT FOUND THEN
        DELETE FROM leases.alternatives a
        WHERE a.ctid = ANY (ARRAY(SELECT n.ctid FROM leases.alternatives n WHERE n.list_id = command.list_id LIMIT most));
    END IF;
    IF FOUND THEN
        RETURN '{"has_more": true}';
    END IF;
    DELETE FROM leases.lists l WHERE l.list_id = command.list_id;
    RETURN '{"has_more": false}';
END $$;

CREATE FUNCTION leases.is_idle_lock(k leases.keys) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT starts_with(k.key, 'lock/') AND k.lease_id IS NULL AND k.pins IS NULL AND k.freezes IS NULL
$$;

CREATE FUNCTION leases.last_used(wanted text) RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT e.at FROM leases.events e WHERE e.sequence = (SELECT max(k.sequence) FROM leases.event_keys k WHERE k.key = wanted)
    );
END $$;

CREATE FUNCTION leases.forget_locks(command leases.forget_locks_command, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    WITH forgotten AS (
        DELETE FROM leases.keys k
        WHERE k.key = ANY (command.keys) AND leases.is_idle_lock(k) AND leases.last_used(k.key) < now - command.unused_for
            -- A lease that has yielded is owed its keys.
            AND NOT EXISTS (SELECT FROM leases.earmarks e WHERE e.key = k.key)
        RETURNING k.token
    )
    UPDATE leases.counters c SET token_floor = greatest(c.token_floor, (SELECT max(f.token) FROM forgotten f))
    WHERE c.singleton;
    RETURN '{}';
END $$;
