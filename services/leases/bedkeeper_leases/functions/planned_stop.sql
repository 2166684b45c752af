-- A replica that is told to stop lengthens heartbeat leases first, so that their holders outlast a restart.
-- None of this takes the lease lock. heartbeat.sql tells the holders, and takes the time back afterwards.

-- A holder trusts nine tenths of a promise, and that must cover the stop itself and five minutes more.
CREATE FUNCTION leases.restart_allowance() RETURNS interval LANGUAGE sql IMMUTABLE AS $$ SELECT interval '6 minutes' $$;

-- Longer than a replica takes to stop, or its last answers would take the promise back.
CREATE FUNCTION leases.stop_window() RETURNS interval LANGUAGE sql IMMUTABLE AS $$ SELECT interval '15 seconds' $$;

CREATE FUNCTION leases.stop_began_at() RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT s.began_at FROM leases.planned_stop s WHERE s.singleton);
END $$;

CREATE FUNCTION leases.is_stopping(now timestamptz) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (now - leases.stop_began_at() BETWEEN interval '-2 seconds' AND leases.stop_window()) IS TRUE;
END $$;

CREATE FUNCTION leases.begin_stop() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.commit_durably();
    UPDATE leases.planned_stop s SET began_at = clock_timestamp() WHERE s.singleton;
END $$;

-- Lengthens and gives one page of the live leases that have a renewer. It never waits for a row while it holds others,
-- which could deadlock with a change. So a locked row ends the page, and is the first of the next.
CREATE FUNCTION leases.lengthen_leases(after bigint, size int) RETURNS SETOF leases.leases LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases;
    is_first boolean := true;
BEGIN
    PERFORM leases.commit_durably();
    FOR lease IN
        SELECT l.* FROM leases.leases l WHERE l.ended_at IS NULL AND l.serial > after AND l.renewer IS NOT NULL
        ORDER BY l.serial LIMIT size
    LOOP
        IF is_first THEN
            PERFORM FROM leases.leases l WHERE l.lease_id = lease.lease_id FOR UPDATE;
        ELSE
            PERFORM FROM leases.leases l WHERE l.lease_id = lease.lease_id FOR UPDATE SKIP LOCKED;
            EXIT WHEN NOT FOUND;
        END IF;
        is_first := false;
        UPDATE leases.leases l
        SET expires_at = greatest(
            l.expires_at, least(clock_timestamp() + make_interval(secs => l.ttl_seconds) + leases.restart_allowance(), l.must_end_by)
        )
        WHERE l.lease_id = lease.lease_id AND l.ended_at IS NULL AND NOT leases.is_due(l, clock_timestamp());
        RETURN NEXT lease;
    END LOOP;
END $$;
