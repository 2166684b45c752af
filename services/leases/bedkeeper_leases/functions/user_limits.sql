-- How many locks and waiters one user may have, and how much history their locks may add in a day.

CREATE FUNCTION leases.over_limit(what text, most bigint, holder text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT leases.refusal('REASON_LIMIT_EXCEEDED', jsonb_build_object('what', what, 'most', most, 'user', holder))
$$;

-- If the keys are locks, counts `added` of them as the user's, and their event as that user's history. Or else gives a refusal.
CREATE FUNCTION leases.count_locks(user_name text, keys text[], added int, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    -- About what each key costs in an event and its index. An ending costs as much again, and is never refused.
    bytes bigint := 4 * octet_length(array_to_string(keys, '')) + 200 * cardinality(keys);
    counted leases.lock_counts;
    most leases.limits;
BEGIN
    IF starts_with(keys[1], 'lock/') IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    INSERT INTO leases.lock_counts AS c VALUES (user_name, added, (now AT TIME ZONE 'UTC')::date, bytes)
    ON CONFLICT ON CONSTRAINT one_count_per_holder DO UPDATE
    SET locks = c.locks + added, history_day = excluded.history_day,
        history_bytes = bytes + CASE WHEN c.history_day = excluded.history_day THEN c.history_bytes ELSE 0 END
    RETURNING c.* INTO counted;
    SELECT m.* INTO most FROM leases.limits m WHERE m.singleton;
    IF (added > 0 AND counted.locks > most.locks OR counted.history_bytes > most.lock_history_bytes) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    UPDATE leases.lock_counts c SET locks = c.locks - added, history_bytes = c.history_bytes - bytes WHERE c.holder = user_name;
    RETURN CASE
        WHEN counted.history_bytes > most.lock_history_bytes
            THEN leases.over_limit('lock_history_bytes', most.lock_history_bytes, user_name)
        ELSE leases.over_limit('locks', most.locks, user_name)
    END;
END $$;

-- The giver pays for the history, so that nobody can use up another's day.
CREATE FUNCTION leases.move_locks(old_holder text, new_holder text, keys text[], now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    most int := (SELECT m.locks FROM leases.limits m WHERE m.singleton);
    refusal jsonb;
BEGIN
    IF NOT starts_with(keys[1], 'lock/') THEN
        RETURN NULL;
    ELSIF cardinality(keys) + coalesce((SELECT c.locks FROM leases.lock_counts c WHERE c.holder = new_holder), 0) > most THEN
        RETURN leases.over_limit('locks', most, new_holder);
    END IF;
    refusal := leases.count_locks(old_holder, keys, -cardinality(keys), now);
    INSERT INTO leases.lock_counts AS c SELECT new_holder, cardinality(keys) WHERE refusal IS NULL
    ON CONFLICT ON CONSTRAINT one_count_per_holder DO UPDATE SET locks = c.locks + excluded.locks;
    RETURN refusal;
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
