-- How many locks and waiters one user may have.

CREATE FUNCTION leases.over_limit(what text, most int, holder text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT leases.refusal('REASON_LIMIT_EXCEEDED', jsonb_build_object('what', what, 'most', most, 'user', holder))
$$;

-- Counts a lease's keys as the holder's if they are locks, or else gives a refusal.
CREATE FUNCTION leases.add_locks(new_holder text, keys text[]) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    held int;
    most int;
BEGIN
    IF NOT starts_with(keys[1], 'lock/') THEN
        RETURN NULL;
    END IF;
    INSERT INTO leases.lock_counts AS c VALUES (new_holder, cardinality(keys))
    ON CONFLICT ON CONSTRAINT one_count_per_holder DO UPDATE SET locks = c.locks + excluded.locks
    RETURNING c.locks, (SELECT m.locks FROM leases.limits m WHERE m.singleton) INTO held, most;
    IF held > most THEN
        PERFORM leases.remove_locks(new_holder, keys);
        RETURN leases.over_limit('locks', most, new_holder);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION leases.remove_locks(old_holder text, keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF starts_with(keys[1], 'lock/') THEN
        UPDATE leases.lock_counts c SET locks = c.locks - cardinality(keys) WHERE c.holder = old_holder;
    END IF;
END $$;

CREATE FUNCTION leases.unless_room_in_queue(waiting_user text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT leases.over_limit('waiters', m.waiters, waiting_user) FROM leases.limits m
        WHERE m.singleton AND m.waiters <= (SELECT count(*) FROM leases.waiters w WHERE w.caller = waiting_user AND w.in_line)
    );
END $$;
