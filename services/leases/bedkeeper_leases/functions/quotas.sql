-- How many labels a user or a team may hold at one time. Maintenance and locks do not count.

CREATE FUNCTION leases.quotas_of(user_name text) RETURNS SETOF leases.quotas LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT subject.is_team, subject.name, q.most
    FROM (SELECT false, user_name UNION ALL SELECT true, m.team FROM leases.members m WHERE m.member = user_name)
            subject (is_team, name),
        LATERAL (
            SELECT q.most FROM leases.quotas q WHERE q.is_team = subject.is_team AND q.name IN (subject.name, '*')
            ORDER BY q.name = '*' LIMIT 1
        ) q;
END $$;

CREATE FUNCTION leases.users_under(quota leases.quotas) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN quota.is_team THEN ARRAY(SELECT m.member FROM leases.members m WHERE m.team = quota.name) ELSE ARRAY[quota.name] END;
END $$;

CREATE FUNCTION leases.labels_held_by(users text[], reserved_after timestamptz)
RETURNS TABLE (label text, during tstzrange, is_granted boolean) LANGUAGE sql STABLE AS $$
    SELECT unnest(leases.labels_of(l)), tstzrange(NULL, l.expires_at), true
    FROM leases.leases l
    WHERE l.holder = ANY (users) AND l.ended_at IS NULL AND l.label <> '' AND l.purpose = 'PURPOSE_PRODUCTION'
        AND NOT starts_with(l.keys[1], 'lock/')
    UNION ALL
    SELECT unnest(leases.labels_in(r.label, r.parts)), tstzrange(r.starts_at, r.ends_at), false
    FROM leases.reservations r
    WHERE r.holder = ANY (users) AND r.closed_at IS NULL AND r.starts_at > reserved_after AND r.label <> ''
        AND r.purpose = 'PURPOSE_PRODUCTION' AND r.keys <> '{}'
$$;

-- Labels that are held already add nothing, so a team that a new policy has put over its quota can still pass a lease
-- between its members. With `are_new` they count again. A refusal has a grade if waiting could help.
CREATE FUNCTION leases.unless_within_quota(
    user_name text, labels text[], wanted tstzrange, now timestamptz, are_new boolean DEFAULT false,
    starts_reservation boolean DEFAULT false
) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- Reservations that are due must not keep each other, or themselves, from starting.
    reserved_after timestamptz := CASE WHEN starts_reservation THEN now ELSE '-infinity' END;
    quota leases.quotas;
    fullest record;
BEGIN
    labels := array_remove(labels, '');
    FOR quota IN SELECT q.* FROM leases.quotas_of(user_name) q WHERE labels <> '{}' ORDER BY q.most, q.is_team, q.name LOOP
        WITH held AS MATERIALIZED (
            SELECT h.* FROM leases.labels_held_by(leases.users_under(quota), reserved_after) h WHERE h.during && wanted
        ), moments AS (
            -- The count can rise only where something begins.
            SELECT lower(wanted) AS at
            UNION SELECT lower(h.during) FROM held h WHERE wanted @> lower(h.during)
        )
        SELECT m.at, counted.taken INTO fullest
        FROM moments m, LATERAL (
            SELECT coalesce(array_agg(DISTINCT h.label), '{}') AS taken,
                coalesce(array_agg(h.label) FILTER (WHERE h.is_granted), '{}') AS granted
            FROM held h WHERE h.during @> m.at
        ) counted
        WHERE (are_new OR NOT labels <@ counted.granted) AND quota.most < cardinality(counted.taken) + (
            SELECT count(*) FROM unnest(labels) asked WHERE are_new OR asked <> ALL (counted.taken)
        )
        ORDER BY m.at LIMIT 1;
        IF FOUND THEN
            RETURN leases.refusal('REASON_QUOTA_EXCEEDED', to_jsonb(quota) || jsonb_build_object(
                'user', user_name, 'held', cardinality(fullest.taken), 'labels', fullest.taken[:10],
                'asked', cardinality(labels), 'at', nullif(fullest.at, now),
                'grade', CASE WHEN cardinality(labels) <= quota.most THEN 'busy' END
            ));
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION leases.unless_offer_within_quota(
    offer leases.offer, request leases.acquire_command, holder text, now timestamptz, are_new boolean DEFAULT false
) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF request.purpose = 'PURPOSE_MAINTENANCE' OR starts_with(offer.keys[1], 'lock/') THEN
        RETURN NULL;
    END IF;
    RETURN leases.unless_within_quota(
        holder, leases.labels_in(offer.label, offer.parts),
        tstzrange(now, now + leases.duration_of(request, leases.terms_for(offer.keys))), now, are_new,
        starts_reservation => request.reservation_id IS NOT NULL
    ) || jsonb_build_object('label', offer.label);
END $$;

-- For a lease that is to be this user's until then.
CREATE FUNCTION leases.unless_may_go_on(lease leases.leases, user_name text, is_admin boolean, until timestamptz, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        leases.unless_allowed(user_name, is_admin, lease.keys),
        CASE WHEN lease.purpose = 'PURPOSE_PRODUCTION' AND NOT starts_with(lease.keys[1], 'lock/')
            THEN leases.unless_within_quota(user_name, leases.labels_of(lease), tstzrange(now, until), now)
        END
    );
END $$;

-- Takes the first waiter of a line from its front if the policy is against it, and says whether it did.
CREATE FUNCTION leases.pass_over(waiter leases.waiters, offer leases.offer, request leases.acquire_command, now timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    why jsonb;
BEGIN
    IF waiter.resumes IS NOT NULL OR (SELECT p.digest = '' FROM leases.policy p WHERE p.singleton) THEN
        RETURN false;
    END IF;
    why := leases.unless_allowed(waiter.caller, request.is_admin, offer.keys);
    -- A waiter with a choice is about to be given a new list, and keeps its place.
    IF why IS NOT NULL AND NOT EXISTS (
        SELECT FROM leases.alternatives a WHERE a.list_id = waiter.list_id AND a.label <> ALL (leases.labels_in(offer.label, offer.parts))
    ) THEN
        UPDATE leases.waiters w SET refusal = why WHERE w.ticket = waiter.ticket;
        PERFORM leases.take_out_of_line(waiter);
        RETURN true;
    END IF;
    -- One that waits for several, and holds some of them itself, would otherwise earmark the others.
    why := leases.unless_offer_within_quota(
        offer, request, waiter.caller, now, are_new => offer.grade > 'free' AND offer.parts IS NOT NULL
    );
    IF why IS NULL THEN
        RETURN false;
    END IF;
    -- They keep their ranks. One user's whole backlog goes at once, since each would get the same answer.
    UPDATE leases.waiters w SET over_quota = why
    WHERE w.list_id = waiter.list_id AND w.in_line AND w.over_quota IS NULL AND w.caller = waiter.caller
        AND (w.ticket = waiter.ticket OR (why->>'at' IS NULL AND w.request->>'purpose' = 'PURPOSE_PRODUCTION'));
    PERFORM leases.update_line(waiter.list_id);
    RETURN true;
END $$;

-- Everyone whose requests count against a quota that this user's do.
CREATE FUNCTION leases.sharing_quotas_with(user_name text) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(leases.users_under(q)) FROM leases.quotas_of(user_name) q);
END $$;

-- After a user has given something up.
CREATE FUNCTION leases.quota_freed(user_name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT min(w.caller) FROM leases.waiters w WHERE w.over_quota IS NOT NULL) IS NOT NULL THEN
        PERFORM leases.return_to_line(leases.sharing_quotas_with(user_name));
    END IF;
END $$;

-- After a user has gained something, so that a waiter who is now over a quota gives up its earmarks.
CREATE FUNCTION leases.quota_used(user_name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    users text[];
BEGIN
    IF (SELECT p.digest <> '' FROM leases.policy p WHERE p.singleton) AND (SELECT min(n.rank) FROM leases.lines n) IS NOT NULL THEN
        users := leases.sharing_quotas_with(user_name);
        UPDATE leases.lines n SET needs_review = true
        WHERE (SELECT w.caller FROM leases.waiters w WHERE w.rank = n.rank) = ANY (users);
    END IF;
END $$;

CREATE FUNCTION leases.return_to_line(users text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lists bigint[];
BEGIN
    WITH returned AS (
        UPDATE leases.waiters w SET over_quota = NULL WHERE w.caller = ANY (users) AND w.over_quota IS NOT NULL RETURNING w.list_id
    )
    SELECT array_agg(DISTINCT r.list_id) INTO lists FROM returned r;
    PERFORM leases.update_line(list) FROM unnest(lists) list;
END $$;
