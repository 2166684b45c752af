-- From a request to a confirmed lease.

CREATE FUNCTION leases.acquire(request leases.acquire_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    asker leases.asker := leases.asker_of(request, leases.rank_of(request, NULL));
    list bigint := CASE WHEN request.keys IS NULL THEN leases.list_of(request, sender.caller) END;
    earlier leases.leases;
    reservation leases.reservations;
    refusal jsonb;
    found_out record;
    offer leases.offer;
    terms leases.terms;
BEGIN
    IF request.keys IS NULL AND list IS NULL THEN
        RETURN leases.refusal('REASON_ALTERNATIVES_UNKNOWN');
    ELSIF request.run_id IS NOT NULL THEN
        SELECT l.* INTO earlier FROM leases.leases l
        WHERE l.run_id = request.run_id AND (l.ended_at IS NULL OR l.confirm_by IS NULL);
        IF FOUND AND earlier.confirm_by IS NULL THEN
            RETURN leases.answer(earlier);
        ELSIF FOUND THEN
            PERFORM leases.finish(earlier, 'END_CAUSE_REPLACED', sender.caller, NULL, now);
            IF NOT leases.serve_queue(now) THEN
                RETURN leases.unfinished();
            END IF;
        END IF;
    END IF;

    IF request.reservation_id IS NOT NULL THEN
        reservation := leases.find_reservation(request.reservation_id);
        refusal := leases.unless_due(reservation, sender.caller, now);
        IF refusal IS NOT NULL THEN
            RETURN refusal;
        END IF;
        request.duration := leases.time_between(now, reservation.ends_at);
        -- A start that is cut short keeps the next try out for this long.
        request.confirm_within := least(request.confirm_within, leases.confirm_deadline(now) - now);
    END IF;

    found_out := leases.offer_for(request, list, asker, now);
    offer := found_out.offer;
    IF offer.grade IS NULL OR leases.must_follow_backlog(offer) THEN
        RETURN leases.unfinished();
    ELSIF offer.grade = 'free' THEN
        RETURN leases.grant(offer, request, sender.caller, sender.acted_by, now + request.confirm_within, NULL, now);
    END IF;
    -- As an argument, the call would keep leases.unless_within from being inlined, which is then planned each time.
    terms := leases.terms_for(offer.keys);
    RETURN coalesce(
        leases.unless_within(request, terms),
        leases.unless_policy_allows(offer, request, sender.caller, now),
        CASE offer.grade WHEN 'reserved' THEN leases.too_long(offer, request, found_out.asker, now) END,
        leases.unavailable(offer, now) || jsonb_build_object(
            'is_cutting', leases.is_cutting(offer, list, now),
            'unhealthy', CASE offer.grade WHEN 'unhealthy' THEN leases.unhealthy_in(list) END,
            'then_reserved', leases.gap_once_free(offer, found_out.asker, now)
        )
    );
END $$;

CREATE FUNCTION leases.unavailable(offer leases.offer, now timestamptz) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT leases.refusal(
        CASE
            WHEN offer.pool IS NOT NULL THEN 'REASON_ADDRESSES_EXHAUSTED'
            WHEN offer.grade = 'maintenance' THEN 'REASON_UNDER_MAINTENANCE'
            ELSE 'REASON_LEASE_UNAVAILABLE'
        END,
        jsonb_build_object(
            'label', offer.label, 'pool', offer.pool, 'grade', offer.grade, 'free_at', offer.free_at, 'now', now,
            'state', leases.key_state(offer.key)
        )
    )
$$;

-- The one way that a lease begins, with or without a wait. The offer is free. With a confirm_by it is provisional.
CREATE FUNCTION leases.grant(
    offer leases.offer, request leases.acquire_command, holder text, acted_by text, confirm_by timestamptz,
    queued_at timestamptz, now timestamptz
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    terms leases.terms := leases.terms_for(offer.keys);
    asker leases.asker := leases.asker_of(request, leases.rank_of(request, NULL));
    gap_end timestamptz := leases.gap_end(offer.keys, asker);
    refusal jsonb := coalesce(
        leases.unless_within(request, terms), leases.unless_policy_allows(offer, request, holder, now),
        leases.count_locks(holder, offer.keys, cardinality(offer.keys), now)
    );
    duration interval := leases.duration_of(request, terms);
    lease leases.leases;
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF gap_end < now + leases.span_of(request, terms) THEN
        asker.until := 'infinity';
        RETURN leases.too_long(offer, request, asker, now);
    END IF;
    INSERT INTO leases.leases AS l (
        lease_id, serial, version, holder, run_id, keys, label, state, term, purpose, policy, overrides, note, station,
        ttl_seconds, process, queued_at, granted_at, expires_at, confirm_by, acted_by, parts, is_check, reservation_id, must_end_by
    ) VALUES (
        gen_random_uuid(), leases.next_sequence(), 1, holder, request.run_id, offer.keys, offer.label,
        CASE WHEN confirm_by IS NULL THEN 'LEASE_STATE_ACTIVE'::leases.lease_state ELSE 'LEASE_STATE_PROVISIONAL' END,
        request.term, request.purpose, request.policy, request.override_reason IS NOT NULL, request.note, request.station,
        CASE request.term WHEN 'TERM_HEARTBEAT' THEN extract(epoch FROM duration) END, request.process, queued_at, now,
        now + duration, confirm_by, acted_by, offer.parts, nullif(request.is_check, false), request.reservation_id,
        CASE request.term WHEN 'TERM_HEARTBEAT' THEN gap_end END
    ) RETURNING l.* INTO lease;
    PERFORM leases.take_keys(lease);
    IF lease.purpose = 'PURPOSE_MAINTENANCE' THEN
        PERFORM leases.review_lines_waiting_for(lease.keys);
    ELSIF lease.label <> '' THEN
        PERFORM leases.quota_used(holder);
    END IF;
    PERFORM leases.record(
        'EVENT_KIND_GRANTED', lease.keys, lease, lease.holder,
        nullif(concat_ws('; ', request.override_reason, 'beyond its term: ' || request.exceed_term_reason), ''), now
    );
    RETURN leases.answer(lease);
END $$;

CREATE FUNCTION leases.confirm(command leases.confirm_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    is_by_user boolean := NOT starts_with(sender.actor, 'service:');
    refusal jsonb := CASE WHEN is_by_user THEN leases.unless_holder(lease, sender.caller) ELSE leases.unless_found(lease) END;
    answer jsonb;
    waited jsonb;
BEGIN
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    -- A user must not confirm a grant whose run may never be stored.
    ELSIF is_by_user AND lease.run_id IS NOT NULL THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    ELSIF lease.confirm_by IS NULL THEN
        RETURN leases.answer(lease);
    ELSIF lease.state = 'LEASE_STATE_ENDED' THEN
        RETURN leases.refusal('REASON_LEASE_EXPIRED', leases.answer(lease));
    END IF;
    lease.confirm_by := NULL;
    lease.state := 'LEASE_STATE_ACTIVE';
    lease.expires_at := least(greatest(lease.expires_at, now + make_interval(secs => lease.ttl_seconds)), lease.must_end_by);
    answer := leases.save(lease, 'EVENT_KIND_CONFIRMED', sender.caller, NULL, now);
    IF lease.reservation_id IS NOT NULL THEN
        PERFORM leases.note_start(lease, now);
    END IF;
    IF lease.queued_at IS NOT NULL THEN
        DELETE FROM leases.waiters w WHERE w.offered = lease.lease_id RETURNING w.sender INTO waited;
        PERFORM leases.remember(jsonb_populate_record(NULL::leases.sender, waited), answer, now);
    END IF;
    RETURN answer;
END $$;

CREATE FUNCTION leases.abandon(command leases.abandon_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
BEGIN
    IF leases.unless_found(lease) IS NOT NULL THEN
        RETURN leases.unless_found(lease);
    -- A slow first try must not give back what its retry has confirmed.
    ELSIF lease.confirm_by IS NULL THEN
        RETURN leases.conflict(lease, 'confirmed');
    END IF;
    RETURN leases.end_stopped(lease, 'END_CAUSE_ABANDONED', sender.caller, now);
END $$;
