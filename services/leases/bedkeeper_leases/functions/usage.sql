-- The usage report. It takes no lock, and reads only the period's events and the leases that lived in it.

-- One holder's unbroken time on one bed. `wait` is on the first one of a lease that was granted in the period.
CREATE TYPE leases.held_interval AS (
    lease_id uuid, bed text, holder text, is_maintenance boolean, during tstzrange, wait interval, acted_by text
);

-- A lease that lived since then is live, or has its ending among the events since.
CREATE FUNCTION leases.leases_since(moment timestamptz, prefix text) RETURNS SETOF uuid LANGUAGE plpgsql STABLE AS $$
DECLARE
    first bigint := leases.first_event_since(moment);
    bed_keys text[] := CASE WHEN prefix <> 'bed/' THEN leases.keys_in_history(prefix) END;
BEGIN
    RETURN QUERY SELECT l.lease_id FROM leases.leases l
    WHERE l.ended_at IS NULL AND EXISTS (SELECT FROM unnest(l.keys) named WHERE starts_with(named, prefix));
    IF bed_keys IS NULL THEN
        RETURN QUERY SELECT e.lease_id FROM leases.events e
        WHERE e.sequence >= first AND e.kind = 'EVENT_KIND_ENDED'
            AND EXISTS (SELECT FROM unnest(e.keys) named WHERE starts_with(named, prefix));
    ELSE
        RETURN QUERY SELECT DISTINCT e.lease_id FROM unnest(bed_keys) named,
            LATERAL (SELECT k.sequence FROM leases.event_keys k WHERE k.key = named AND k.sequence >= first OFFSET 0) k,
            LATERAL (SELECT e.lease_id, e.kind FROM leases.events e WHERE e.sequence = k.sequence OFFSET 0) e
        WHERE e.kind = 'EVENT_KIND_ENDED';
    END IF;
END $$;

CREATE FUNCTION leases.held_intervals(since timestamptz, until timestamptz, prefix text)
RETURNS SETOF leases.held_interval LANGUAGE sql STABLE AS $$
    SELECT l.lease_id, beds.bed, part.holder, l.purpose = 'PURPOSE_MAINTENANCE', tstzrange(part.began, part.ended),
        CASE WHEN part.is_first AND l.granted_at >= since THEN l.granted_at - l.queued_at END, part.acted_by
    FROM (SELECT DISTINCT id FROM leases.leases_since(since, prefix) id) found,
        LATERAL (SELECT l.* FROM leases.leases l WHERE l.lease_id = found.id OFFSET 0) l,
        LATERAL (
            SELECT change.*, row_number() OVER (ORDER BY change.sequence) = 1 AS is_first FROM (
                -- An expiry is recorded a little after it happens, so the lease's own time counts and not its event's.
                SELECT e.sequence, e.kind, e.lease->>'holder' AS holder, e.lease->>'acted_by' AS acted_by,
                    first_value(e.keys) OVER in_order AS keys,
                    greatest(e.at, since) AS began, least(lead(e.at) OVER in_order, l.ended_at, until) AS ended
                FROM leases.events e
                WHERE e.lease_id = l.lease_id AND e.kind IN (
                    'EVENT_KIND_GRANTED', 'EVENT_KIND_TRANSFERRED', 'EVENT_KIND_YIELDED', 'EVENT_KIND_RESUMED'
                )
                WINDOW in_order AS (ORDER BY e.sequence)
            ) change
            WHERE change.kind <> 'EVENT_KIND_YIELDED' AND change.began < change.ended
        ) part,
        LATERAL (
            SELECT DISTINCT split_part(named, '/', 2) AS bed FROM unnest(part.keys) named WHERE starts_with(named, prefix)
        ) beds
    -- A grant that was never confirmed could not be used.
    WHERE l.confirm_by IS NULL
$$;

CREATE FUNCTION leases.seconds_in(times tstzmultirange) RETURNS numeric LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN (SELECT sum(extract(epoch FROM upper(part) - lower(part))) FROM unnest(times) part);
END $$;

-- `prefix` is that of all beds or of one. With `only_user`, all other holders are one, who has no name.
CREATE FUNCTION leases.usage(period interval, until timestamptz, prefix text, only_user text) RETURNS jsonb
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    -- In seconds, since a day is 23 or 25 hours long where the session's time zone changes its clocks.
    asked timestamptz := until - make_interval(secs => extract(epoch FROM period));
    since timestamptz := greatest(
        asked, (SELECT c.pruned_until FROM leases.counters c WHERE c.singleton AND c.pruned_until < until)
    );
BEGIN
    RETURN (
        WITH held AS MATERIALIZED (
            SELECT h.lease_id, h.bed, CASE WHEN h.holder <> only_user THEN '' ELSE h.holder END AS holder,
                h.is_maintenance, h.during, h.wait, CASE WHEN h.holder <> only_user THEN NULL ELSE h.acted_by END AS acted_by
            FROM leases.held_intervals(since, until, prefix) h
        ), subjects AS NOT MATERIALIZED (
            SELECT s.kind, s.name COLLATE "C" AS name, h.* FROM held h, LATERAL (
                VALUES ('bed', h.bed), ('user', h.holder)
                UNION ALL SELECT 'team', m.team FROM leases.members m WHERE m.member = h.holder AND only_user IS NULL
            ) s (kind, name)
        ), times AS (
            SELECT kind, name, sum(held) AS held, coalesce(sum(maintenance), 0) AS maintenance FROM (
                SELECT kind, name, leases.seconds_in(range_agg(during)) AS held,
                    leases.seconds_in(range_agg(during) FILTER (WHERE is_maintenance)) AS maintenance
                FROM subjects GROUP BY kind, name, bed
            ) on_one_bed GROUP BY kind, name
        ), counts AS (
            SELECT kind, name, count(*) AS leases, count(wait) AS waits, coalesce(sum(wait), 0) AS waited,
                coalesce(max(wait), 0) AS longest_wait
            FROM (SELECT kind, name, extract(epoch FROM max(wait)) AS wait FROM subjects GROUP BY kind, name, lease_id) of_one_lease
            GROUP BY kind, name
        )
        SELECT jsonb_build_object(
            'since', since,
            'is_pruned', since > asked,
            'rows', ARRAY(SELECT to_jsonb(sums) FROM (times JOIN counts USING (kind, name)) sums),
            'acted', ARRAY(
                SELECT DISTINCT jsonb_build_object('kind', kind, 'name', name, 'by', acted_by) FROM subjects WHERE acted_by IS NOT NULL
            ),
            'intervals', ARRAY(
                SELECT jsonb_build_object(
                    'lease_id', h.lease_id, 'holder', h.holder, 'is_maintenance', h.is_maintenance,
                    'since', lower(h.during), 'until', upper(h.during), 'acted_by', h.acted_by
                ) FROM held h WHERE prefix <> 'bed/' ORDER BY h.during
            ),
            'timeouts', ARRAY(
                SELECT jsonb_build_object(
                    'label', t.label, 'caller', t.caller, 'count', count(*),
                    'teams', ARRAY(SELECT m.team FROM leases.members m WHERE m.member = t.caller AND only_user IS NULL)
                )
                FROM leases.timeouts t WHERE t.at >= since AND t.at <= until GROUP BY t.label, t.caller
            )
        )
    );
END $$;

-- `refusal` is the answer to a waiter whose time has run out.
CREATE FUNCTION leases.record_timeout(waiter leases.waiters, refusal jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO leases.timeouts (at, caller, label)
    SELECT waiter.deadline, waiter.caller, coalesce(refusal->>'label', first.label)
    FROM (SELECT a.label, a.groups FROM leases.alternatives a WHERE a.list_id = waiter.list_id ORDER BY a.preference LIMIT 1) first
    WHERE first.groups @? '$.** ? (@ starts with "bed/")';
END $$;
