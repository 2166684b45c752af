-- A reservation's life. The orchestrator starts it with an ordinary request, so its lease begins in leases.grant.

-- Its reservation_id is null if there is no such reservation.
CREATE FUNCTION leases.find_reservation(id uuid) RETURNS leases.reservations LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT r FROM leases.reservations r WHERE r.reservation_id = id);
END $$;

CREATE FUNCTION leases.reserved_labels(reservation leases.reservations) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN reservation.parts IS NULL THEN ARRAY[reservation.label]
        ELSE ARRAY(SELECT part->>'label' FROM jsonb_array_elements(reservation.parts) part) END
$$;

CREATE FUNCTION leases.shown_reservation(id uuid) RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT to_jsonb(leases.find_reservation(id)) - 'start_order' $$;

CREATE FUNCTION leases.reservation_answer(id uuid) RETURNS jsonb
LANGUAGE sql STABLE AS $$ SELECT jsonb_build_object('reservation', leases.shown_reservation(id)) $$;

-- A refusal, or the reservation that an earlier try made. Null if neither.
CREATE FUNCTION leases.unless_reservable(command leases.reserve_command, caller text, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    earlier leases.reservations := leases.find_reservation(command.reservation_id);
BEGIN
    IF (earlier.holder, earlier.starts_at, earlier.start_order) = (caller, command.starts_at, command.start_order) THEN
        RETURN leases.reservation_answer(earlier.reservation_id);
    ELSIF earlier.reservation_id IS NOT NULL THEN
        RETURN leases.refusal('REASON_REQUEST_ID_REUSED');
    ELSIF command.starts_at <= now THEN
        RETURN leases.refusal('REASON_INVALID_ARGUMENT', jsonb_build_object('starts_at', command.starts_at, 'now', now));
    ELSIF command.starts_at > now + command.horizon THEN
        RETURN leases.refusal('REASON_LIMIT_EXCEEDED', jsonb_build_object('horizon', extract(epoch FROM command.horizon)));
    ELSIF command.most <= (SELECT count(*) FROM leases.reservations r WHERE r.holder = caller AND r.closed_at IS NULL) THEN
        RETURN leases.over_limit('reservations', command.most, caller);
    END IF;
    RETURN NULL;
END $$;

-- The keys were chosen without the lock. If they have been taken since, the caller plans again.
CREATE FUNCTION leases.reserve(command leases.reserve_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    request leases.acquire_command := leases.parsed(NULL::leases.acquire_command, command.request);
    offer leases.offer := jsonb_populate_record(NULL::leases.offer, command.offer);
    asker leases.asker := leases.asker_ahead(command.starts_at, (command.offer->>'duration')::interval, command.cleanup);
    answer jsonb := coalesce(
        leases.unless_reservable(command, sender.caller, now), leases.unless_within(request, leases.terms_for(offer.keys)),
        leases.unless_allowed(sender.caller, request.is_admin, offer.keys),
        CASE request.purpose WHEN 'PURPOSE_PRODUCTION' THEN leases.unless_within_quota(
            sender.caller, leases.labels_in(offer.label, offer.parts), tstzrange(command.starts_at, asker.until), now
        ) END
    );
    reservation leases.reservations;
BEGIN
    IF answer IS NOT NULL THEN
        RETURN answer;
    ELSIF (leases.worst_obstacle(offer.keys, asker)).grade > 'free' THEN
        RETURN '{"is_taken": true}';
    END IF;
    INSERT INTO leases.reservations AS r (
        reservation_id, serial, holder, acted_by, label, keys, parts, purpose, note, station, start_order, starts_at, ends_at,
        cleanup, created_at, is_admin
    ) VALUES (
        command.reservation_id, leases.next_sequence(), sender.caller, sender.acted_by, offer.label, offer.keys, offer.parts,
        request.purpose, request.note, request.station, command.start_order, command.starts_at, asker.until, command.cleanup, now,
        request.is_admin IS TRUE
    ) RETURNING r.* INTO reservation;
    PERFORM leases.reserve_keys(reservation, offer.keys), leases.quota_used(sender.caller);
    RETURN leases.reservation_answer(reservation.reservation_id);
END $$;

CREATE FUNCTION leases.reserve_keys(reservation leases.reservations, keys text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO leases.reserved_keys (key, needed_from, ends_at, reservation_id)
    SELECT named, reservation.starts_at - leases.cleanup_at(named, reservation.cleanup), reservation.ends_at,
        reservation.reservation_id
    FROM unnest(keys) named;
    PERFORM leases.review_lines_waiting_for(keys);
    -- A line that waits for addresses may no longer fit either.
    IF 'ip/' = ANY (leases.with_any_address(keys)) THEN
        PERFORM leases.drop_hints('{ip/}');
    END IF;
END $$;

-- Its lease_id is null if no try to start it is under way.
CREATE FUNCTION leases.starting_lease(id uuid) RETURNS leases.leases LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT l FROM leases.leases l WHERE l.reservation_id = id AND (l.ended_at IS NULL OR l.confirm_by IS NULL));
END $$;

CREATE FUNCTION leases.unless_due(reservation leases.reservations, caller text, now timestamptz) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN reservation.holder IS DISTINCT FROM caller THEN leases.refusal('REASON_NOT_FOUND', '{"reservation": null}')
        WHEN reservation.closed_at IS NOT NULL OR reservation.starts_at > now
            OR (leases.starting_lease(reservation.reservation_id)).lease_id IS NOT NULL
            THEN leases.refusal('REASON_LEASE_STATE_CONFLICT', leases.reservation_answer(reservation.reservation_id))
    END
$$;

-- It stays pending until its lease is confirmed, so a try that is cut short loses nothing.
CREATE FUNCTION leases.note_start(lease leases.leases, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    reservation leases.reservations := leases.find_reservation(lease.reservation_id);
    granted text[] := leases.labels_of(lease);
    reserved text[] := leases.reserved_labels(reservation);
BEGIN
    PERFORM leases.close_reservation(reservation, 'RESERVATION_STATE_STARTED', NULL, now);
    UPDATE leases.reservations r
    SET lease_id = lease.lease_id, run_id = lease.run_id, label = lease.label, keys = lease.keys, parts = lease.parts,
        moved_from = CASE WHEN NOT lower(reserved::text)::text[] <@ lower(granted::text)::text[] THEN reserved END
    WHERE r.reservation_id = lease.reservation_id;
END $$;

CREATE FUNCTION leases.close_reservation(
    reservation leases.reservations, outcome leases.reservation_state, actor text, now timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM leases.reserved_keys k WHERE k.reservation_id = reservation.reservation_id;
    UPDATE leases.reservations r
    SET state = outcome, closed_at = least(now, r.ends_at), cancelled_by = actor, needs_plan = false, version = r.version + 1,
        late_reason = coalesce(r.late_reason, CASE outcome WHEN 'RESERVATION_STATE_MISSED' THEN 'The hub did not start it.' END)
    WHERE r.reservation_id = reservation.reservation_id;
    PERFORM leases.note_unreserved(reservation, now);
END $$;

-- After a reservation has given up its keys.
CREATE FUNCTION leases.note_unreserved(reservation leases.reservations, now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.quota_freed(reservation.holder), leases.drop_hints(reservation.keys), leases.put_off_ends(reservation.keys, now);
END $$;

CREATE FUNCTION leases.cancel_reservation(command leases.cancel_reservation_command, sender leases.sender, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    reservation leases.reservations := leases.find_reservation(command.reservation_id);
    lease leases.leases := leases.starting_lease(command.reservation_id);
BEGIN
    IF reservation.reservation_id IS NULL THEN
        RETURN leases.refusal('REASON_NOT_FOUND', '{"reservation": null}');
    ELSIF reservation.holder <> sender.caller AND NOT command.is_admin THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    ELSIF reservation.state = 'RESERVATION_STATE_STARTED' THEN
        RETURN leases.refusal('REASON_LEASE_STATE_CONFLICT', leases.reservation_answer(command.reservation_id));
    ELSIF reservation.closed_at IS NULL THEN
        IF lease.lease_id IS NOT NULL THEN
            PERFORM leases.finish(lease, 'END_CAUSE_ABANDONED', sender.caller, NULL, now);
        END IF;
        PERFORM leases.close_reservation(reservation, 'RESERVATION_STATE_CANCELLED', sender.caller, now);
    END IF;
    RETURN leases.reservation_answer(command.reservation_id);
END $$;

CREATE FUNCTION leases.mark_late(command leases.mark_late_command, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    keys text[];
BEGIN
    IF command.gives_up_version IS NOT NULL THEN
        RETURN leases.give_up_keys(command, now);
    END IF;
    UPDATE leases.reservations r SET late_reason = command.reason, version = r.version + 1
    WHERE r.reservation_id = command.reservation_id AND r.closed_at IS NULL AND r.starts_at <= now
        AND r.late_reason IS DISTINCT FROM command.reason
    RETURNING r.keys INTO keys;
    -- Maintenance may now go ahead of it.
    PERFORM leases.drop_hints(keys);
    RETURN '{}';
END $$;

-- A reservation of all of `whole` gains the keys that a new manifest adds, unless another has them in its span.
CREATE FUNCTION leases.cover_by_reservations(whole text[], for_production text[], for_maintenance text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    reservation leases.reservations;
    gained text[];
BEGIN
    FOR reservation IN
        SELECT r.* FROM leases.reserved_keys k JOIN leases.reservations r USING (reservation_id)
        WHERE k.key = whole[1] AND r.keys @> whole
    LOOP
        gained := ARRAY(
            SELECT DISTINCT named
            FROM unnest(CASE reservation.purpose WHEN 'PURPOSE_MAINTENANCE' THEN for_maintenance ELSE for_production END) named
            WHERE NOT EXISTS (
                SELECT FROM leases.reserved_keys k
                WHERE k.key = named AND k.needed_from < reservation.ends_at
                    AND k.ends_at > reservation.starts_at - leases.cleanup_at(named, reservation.cleanup)
            )
        );
        CONTINUE WHEN cardinality(gained) = 0;
        UPDATE leases.reservations r SET keys = r.keys || gained, version = r.version + 1
        WHERE r.reservation_id = reservation.reservation_id;
        PERFORM leases.reserve_keys(reservation, gained);
    END LOOP;
END $$;
