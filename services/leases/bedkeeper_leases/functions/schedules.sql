-- The facts from which schedules.py works out when a user could reserve some keys.

-- What keeps a reservation off these keys, as in leases.obstacles_in_span. A booking has no start.
CREATE FUNCTION leases.spans_taken(keys text[], period tstzrange, cleanup interval) RETURNS jsonb[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT jsonb_build_object('start', t.needed_from, 'end', t.ends_at + leases.cleanup_at(named, cleanup))
        FROM unnest(keys) named, LATERAL (
            SELECT r.needed_from, r.ends_at FROM leases.reserved_keys r
            WHERE r.key = named AND r.needed_from < upper(period) AND r.ends_at > lower(period) - cleanup
            UNION ALL SELECT NULL, l.expires_at FROM leases.claimants(named) l WHERE l.term = 'TERM_BOOKING'
        ) t
    );
END $$;

-- The leases, reservations and freezes on these keys, and on any other under the prefix.
CREATE FUNCTION leases.occupants(keys text[], prefix text, period tstzrange) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    shown text[] := ARRAY(
        SELECT unnest(keys)
        UNION SELECT k.key FROM leases.keys k WHERE k.key >= prefix AND k.key < prefix || chr(1114111)
        UNION SELECT k.key FROM leases.reserved_keys k WHERE k.key >= prefix AND k.key < prefix || chr(1114111)
    );
BEGIN
    RETURN jsonb_build_object(
        'leases', ARRAY(SELECT DISTINCT ON (l.serial) to_jsonb(l) FROM unnest(shown) named, leases.claimants(named) l ORDER BY l.serial),
        'reservations', ARRAY(
            SELECT leases.shown_reservation(r.reservation_id) FROM leases.reserved_keys r
            WHERE r.key = ANY (shown) AND r.needed_from < upper(period) AND r.ends_at > lower(period)
            GROUP BY r.reservation_id ORDER BY min(r.needed_from)
        ),
        'frozen', ARRAY(
            SELECT leases.key_state(named) FROM unnest(shown) named
            WHERE (SELECT k.freezes FROM leases.keys k WHERE k.key = named) IS NOT NULL OR EXISTS (SELECT FROM leases.closure_at(named))
        )
    );
END $$;

-- Stable, so that all its reads see one moment, and a reservation that starts meanwhile is seen once.
CREATE FUNCTION leases.schedules(subjects jsonb, period tstzrange, caller text, is_admin boolean, most int, cleanup interval)
RETURNS jsonb LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN jsonb_build_object(
        'now', now(),
        'refusal', CASE WHEN most <= (SELECT count(*) FROM leases.reservations r WHERE r.holder = caller AND r.closed_at IS NULL)
            THEN leases.over_limit('reservations', most, caller) END,
        'quotas', ARRAY(
            SELECT jsonb_build_object('most', q.most, 'held', ARRAY(
                SELECT jsonb_build_object('label', h.label, 'start', lower(h.during), 'end', upper(h.during), 'is_granted', h.is_granted)
                FROM leases.labels_held_by(leases.users_under(q), '-infinity') h WHERE h.during && period
            )) FROM leases.quotas_of(caller) q
        ),
        'subjects', ARRAY(
            SELECT leases.occupants(s.keys, s.prefix, period) || jsonb_build_object(
                'refusal', leases.unless_allowed(caller, is_admin, s.keys), 'taken', leases.spans_taken(s.keys, period, cleanup),
                'usual', extract(epoch FROM terms.usual), 'longest', extract(epoch FROM terms.per_grant)
            )
            FROM ROWS FROM (jsonb_to_recordset(subjects) AS (prefix text, keys text[])) WITH ORDINALITY s (prefix, keys, number),
                leases.terms_for(s.keys) terms
            ORDER BY s.number
        )
    );
END $$;
