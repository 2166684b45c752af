-- What each replica calls once a second. It takes the lock only if something is due.

CREATE FUNCTION leases.poll(me uuid) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    now timestamptz := leases.catch_up();
    steady timestamptz;
BEGIN
    -- So that readers see a closed lab before anybody asks it for something.
    IF leases.has_moved() THEN
        PERFORM leases.change('[]');
    END IF;
    -- After a start or an outage of the database every replica looks dead, so only one that has been up for a while judges.
    SELECT r.steady_since INTO steady FROM leases.replicas r WHERE r.replica = me AND r.seen_at > now - interval '3 seconds';
    IF steady <= now - interval '5 seconds' AND EXISTS (SELECT FROM leases.dead_replicas(now)) THEN
        PERFORM leases.change(jsonb_build_array(
            jsonb_build_object('action', 'drop_replicas', 'sender', jsonb_populate_record(NULL::leases.sender, '{}'))
        ));
    END IF;
    -- Last, so that this row is never locked by someone who waits for the lease lock.
    INSERT INTO leases.replicas VALUES (me, clock_timestamp(), now)
    ON CONFLICT ON CONSTRAINT one_row_per_replica
    DO UPDATE SET seen_at = excluded.seen_at, steady_since = coalesce(steady, now);
    RETURN jsonb_build_object(
        'queue_version', (SELECT c.queue_version FROM leases.counters c),
        'sequence', leases.next_sequence() - 1,
        'due_in', extract(epoch FROM leases.next_deadline() - clock_timestamp())
    );
END $$;

CREATE FUNCTION leases.dead_replicas(now timestamptz) RETURNS SETOF uuid
LANGUAGE sql STABLE AS $$ SELECT r.replica FROM leases.replicas r WHERE r.seen_at < now - interval '5 seconds' $$;

CREATE FUNCTION leases.drop_replicas(now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    dead uuid[] := ARRAY(SELECT leases.dead_replicas(now));
BEGIN
    PERFORM leases.take_out_of_line(w) FROM leases.waiters w WHERE w.in_line AND w.replica = ANY (dead);
    DELETE FROM leases.replicas r WHERE r.replica = ANY (dead);
    RETURN '{}';
END $$;
