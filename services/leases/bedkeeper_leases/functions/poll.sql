-- What each replica calls once a second. It does not take the lock, but says when a change is needed.

CREATE FUNCTION leases.poll(me uuid) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    now timestamptz := clock_timestamp();
    steady timestamptz;
BEGIN
    SELECT r.steady_since INTO steady FROM leases.replicas r WHERE r.replica = me AND r.seen_at > now - interval '3 seconds';
    -- It never goes back, so that a step of the clock shows.
    INSERT INTO leases.replicas AS r VALUES (me, now, now)
    ON CONFLICT ON CONSTRAINT one_row_per_replica
    DO UPDATE SET seen_at = greatest(r.seen_at, now), steady_since = coalesce(steady, now);
    RETURN jsonb_build_object(
        'queue_version', (SELECT c.queue_version FROM leases.counters c),
        'sequence', leases.last_sequence(),
        'due_in', extract(epoch FROM leases.next_deadline() - clock_timestamp()),
        -- Among other things, so that readers see a closed lab before anybody asks it for something.
        'has_work', leases.on_time_at() IS NULL OR leases.has_moved() OR leases.has_backlog()
            OR (SELECT min(c.claim_until) <= now FROM leases.conditions c WHERE c.claim_until IS NOT NULL) IS TRUE,
        -- After a start or an outage of the database every replica looks dead, so only one that has been up a while judges.
        'has_dead_replicas', steady <= now - interval '5 seconds' AND EXISTS (SELECT FROM leases.dead_replicas(now))
    );
END $$;

CREATE FUNCTION leases.dead_replicas(now timestamptz) RETURNS SETOF uuid
LANGUAGE sql STABLE AS $$ SELECT r.replica FROM leases.replicas r WHERE r.seen_at < now - interval '5 seconds' $$;

-- Their waiters are passed over, as a deadline, and keep their ranks.
CREATE FUNCTION leases.drop_replicas(now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    dead uuid[] := ARRAY(SELECT leases.dead_replicas(now));
BEGIN
    UPDATE leases.waiters w SET absent_at = coalesce(leases.back_by(w, now), now) WHERE w.in_line AND w.replica = ANY (dead);
    DELETE FROM leases.replicas r WHERE r.replica = ANY (dead);
    RETURN '{}';
END $$;
