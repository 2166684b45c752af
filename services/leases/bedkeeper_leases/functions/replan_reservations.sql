-- A policy or a manifest can leave a reservation with keys that it could never start on. It keeps them until the
-- orchestrator has planned it again, and then has either new keys or none.

CREATE FUNCTION leases.ask_for_plans(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.reservations r SET needs_plan = true, version = r.version + 1 WHERE r.reservation_id = ANY (ids);
END $$;

-- After a change to the pools or the teams.
CREATE FUNCTION leases.judge_reservations_again() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM leases.ask_for_plans(ARRAY(
        SELECT r.reservation_id
        FROM leases.key_rules rule,
            -- '0' is the character after '/', with which each prefix ends.
            LATERAL (
                SELECT k.reservation_id FROM leases.reserved_keys k
                WHERE k.key >= rule.prefix AND k.key < left(rule.prefix, -1) || '0' OFFSET 0
            ) k,
            LATERAL leases.find_reservation(k.reservation_id) r
        WHERE rule.teams IS NOT NULL AND NOT r.is_admin
            AND NOT EXISTS (SELECT FROM leases.members m WHERE m.member = r.holder AND m.team = ANY (rule.teams))
    ));
END $$;

-- The version keeps a plan that was made before the latest policy, manifest or plan from being stored.
CREATE FUNCTION leases.unless_replannable(reservation leases.reservations, version bigint, caller text) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN reservation.holder IS DISTINCT FROM caller THEN leases.refusal('REASON_NOT_FOUND', '{"reservation": null}')
        WHEN NOT reservation.needs_plan OR reservation.version <> unless_replannable.version
            THEN leases.refusal('REASON_LEASE_STATE_CONFLICT', leases.reservation_answer(reservation.reservation_id))
    END
$$;

CREATE FUNCTION leases.asker_again(reservation leases.reservations) RETURNS leases.asker LANGUAGE plpgsql STABLE AS $$
DECLARE
    asker leases.asker := leases.asker_ahead(reservation.starts_at, interval '0', reservation.cleanup);
BEGIN
    asker.until := reservation.ends_at;
    asker.reservation_id := reservation.reservation_id;
    RETURN asker;
END $$;

-- As leases.plan_reservation. The labels and keys that it has go first.
CREATE FUNCTION leases.plan_reservation_again(arguments jsonb, caller text) RETURNS jsonb LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    command leases.reserve_command := leases.parsed(NULL::leases.reserve_command, arguments);
    reservation leases.reservations := leases.find_reservation(command.reservation_id);
    answer jsonb := leases.unless_replannable(reservation, command.version, caller);
    request leases.acquire_command := leases.parsed(NULL::leases.acquire_command, command.request);
    list bigint := leases.list_of(request, caller);
    offer leases.offer;
BEGIN
    IF answer IS NOT NULL THEN
        RETURN answer;
    END IF;
    offer := leases.offer_as_reserved(list, leases.asker_again(reservation));
    IF offer.grade IS NULL THEN
        offer := leases.offer_ahead(list, leases.asker_again(reservation));
    END IF;
    RETURN CASE
        WHEN offer.grade IS NULL THEN leases.refusal('REASON_ALTERNATIVES_UNKNOWN')
        WHEN offer.grade = 'free'
            THEN jsonb_build_object('offer', jsonb_build_object('label', offer.label, 'keys', offer.keys, 'parts', offer.parts))
        ELSE coalesce(leases.unless_allowed(caller, request.is_admin, offer.keys), leases.slot_taken(offer, NULL, NULL))
    END;
END $$;

-- As leases.reserve.
CREATE FUNCTION leases.reserve_again(command leases.reserve_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    reservation leases.reservations := leases.find_reservation(command.reservation_id);
    request leases.acquire_command := leases.parsed(NULL::leases.acquire_command, command.request);
    offer leases.offer := jsonb_populate_record(NULL::leases.offer, command.offer);
    labels text[] := leases.labels_in(offer.label, offer.parts);
    reserved text[] := leases.reserved_labels(reservation);
    answer jsonb;
BEGIN
    request.duration := leases.time_between(reservation.starts_at, reservation.ends_at);
    answer := coalesce(
        leases.unless_replannable(reservation, command.version, sender.caller),
        leases.unless_within(request, leases.terms_for(offer.keys)),
        leases.unless_allowed(sender.caller, request.is_admin, offer.keys),
        -- One that has keys is counted already.
        CASE WHEN reservation.keys = '{}' AND reservation.purpose = 'PURPOSE_PRODUCTION'
            THEN leases.unless_within_quota(sender.caller, labels, tstzrange(reservation.starts_at, reservation.ends_at), now)
        END
    );
    IF answer IS NOT NULL THEN
        RETURN answer;
    ELSIF (leases.worst_obstacle(offer.keys, leases.asker_again(reservation))).grade > 'free' THEN
        RETURN '{"is_taken": true}';
    END IF;
    DELETE FROM leases.reserved_keys k WHERE k.reservation_id = reservation.reservation_id;
    PERFORM leases.reserve_keys(reservation, offer.keys);
    UPDATE leases.reservations r
    SET label = offer.label, keys = offer.keys, parts = offer.parts, needs_plan = false, is_admin = request.is_admin IS TRUE,
        version = r.version + 1, late_reason = CASE WHEN r.keys <> '{}' THEN r.late_reason END,
        moved_from = CASE WHEN lower(reserved::text)::text[] <@ lower(labels::text)::text[] THEN r.moved_from ELSE reserved END
    WHERE r.reservation_id = reservation.reservation_id;
    PERFORM leases.note_unreserved(reservation, now), leases.quota_used(sender.caller);
    RETURN leases.reservation_answer(reservation.reservation_id);
END $$;

-- It stays pending, so it gets keys again if a later plan finds some, and it is still tried at its start.
CREATE FUNCTION leases.give_up_keys(command leases.mark_late_command, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    reservation leases.reservations := leases.find_reservation(command.reservation_id);
BEGIN
    IF leases.unless_replannable(reservation, command.gives_up_version, reservation.holder) IS NULL AND reservation.needs_plan THEN
        DELETE FROM leases.reserved_keys k WHERE k.reservation_id = reservation.reservation_id;
        UPDATE leases.reservations r SET keys = '{}', late_reason = command.reason, version = r.version + 1
        WHERE r.reservation_id = reservation.reservation_id;
        PERFORM leases.note_unreserved(reservation, now);
    END IF;
    RETURN '{}';
END $$;
