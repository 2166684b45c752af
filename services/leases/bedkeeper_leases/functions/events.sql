-- Writes a lease and its event together.

CREATE FUNCTION leases.last_sequence() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT e.sequence FROM leases.events e ORDER BY e.sequence DESC LIMIT 1), 0);
END $$;

-- leases.change sets it under the lock, so events commit in the order of their numbers, with no gap.
CREATE FUNCTION leases.next_sequence() RETURNS bigint
LANGUAGE sql AS $$ SELECT current_setting('bedkeeper.next_sequence')::bigint $$;

CREATE FUNCTION leases.record(
    kind leases.event_kind, keys text[], lease leases.leases, actor text, reason text, now timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    number bigint := set_config('bedkeeper.next_sequence', (leases.next_sequence() + 1)::text, true)::bigint - 1;
BEGIN
    INSERT INTO leases.events (sequence, at, kind, actor, reason, keys, lease_id, lease, acted_by)
    VALUES (number, now, kind, coalesce(actor, ''), coalesce(reason, ''), keys, lease.lease_id,
        CASE WHEN lease.lease_id IS NOT NULL THEN leases.part_to_record(lease, kind, keys) END,
        CASE
            -- A waiter is granted its lease by another's command.
            WHEN kind = 'EVENT_KIND_GRANTED' THEN lease.acted_by
            WHEN starts_with(current_setting('bedkeeper.acting', true), actor || ' ')
                THEN split_part(current_setting('bedkeeper.acting'), ' ', 2)
        END);
    INSERT INTO leases.event_keys (key, sequence, token, pins, freezes)
    SELECT k.key, number, k.token, k.pins, k.freezes FROM leases.keys k WHERE k.key = ANY (record.keys);
END $$;

-- History is most of what a lab stores. So an event leaves out what its own columns say, and only the grant has the
-- fields that never change, or that follow from kept_at.
CREATE FUNCTION leases.part_to_record(lease leases.leases, kind leases.event_kind, event_keys text[]) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT jsonb_strip_nulls(to_jsonb(lease) - (
        '{lease_id,serial,granted_at,renewer,beat_number}'::text[]
        || CASE WHEN lease.keys = event_keys THEN '{keys}'::text[] END
        || CASE WHEN kind <> 'EVENT_KIND_GRANTED' THEN
            '{run_id,is_check,term,purpose,note,station,ttl_seconds,process,policy,overrides,queued_at}'::text[]
        END
        || CASE WHEN kind <> 'EVENT_KIND_GRANTED' AND lease.is_relabelled IS NULL THEN '{label,parts}'::text[] END
    ))
$$;

-- The lease as an event left it.
CREATE FUNCTION leases.lease_at(event leases.events) RETURNS leases.leases LANGUAGE plpgsql STABLE AS $$
DECLARE
    first leases.events := event;
    lease leases.leases;
BEGIN
    IF event.kind <> 'EVENT_KIND_GRANTED' THEN
        SELECT e.* INTO first FROM leases.events e WHERE e.lease_id = event.lease_id ORDER BY e.lease_id, e.sequence LIMIT 1;
    END IF;
    lease := jsonb_populate_record(
        NULL::leases.leases,
        jsonb_build_object('lease_id', event.lease_id, 'serial', first.sequence, 'granted_at', first.at, 'keys', event.keys)
            || (first.lease - '{keys,confirm_by,yield_by,maintainer,acted_by,must_end_by}'::text[]) || event.lease
    );
    RETURN CASE WHEN lease.kept_at IS NULL THEN lease ELSE leases.as_booking(lease) END;
END $$;

CREATE FUNCTION leases.whole_event(event leases.events) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT to_jsonb(event)
        || jsonb_build_object('lease', CASE WHEN event.lease_id IS NOT NULL THEN to_jsonb(leases.lease_at(event)) END)
$$;

CREATE FUNCTION leases.save(lease leases.leases, kind leases.event_kind, actor text, reason text, now timestamptz)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    lease.version := lease.version + 1;
    UPDATE leases.leases l
    SET version = lease.version, holder = lease.holder, keys = lease.keys, state = lease.state, shares = lease.shares,
        -- A heartbeat may have moved it since the lease was read, as heartbeats do not take the lock.
        expires_at = greatest(l.expires_at, lease.expires_at),
        confirm_by = lease.confirm_by, yield_by = lease.yield_by,
        maintainer = lease.maintainer, ended_at = lease.ended_at, end_cause = lease.end_cause,
        end_actor = lease.end_actor, end_reason = lease.end_reason, stop_by = lease.stop_by,
        must_end_by = lease.must_end_by, last_freeze = lease.last_freeze, transferred_at = lease.transferred_at, acted_by = lease.acted_by
    WHERE l.lease_id = lease.lease_id RETURNING l.expires_at INTO lease.expires_at;
    PERFORM leases.record(kind, lease.keys, lease, actor, reason, now);
    RETURN leases.answer(lease);
END $$;

-- Wakes the watchers on every replica. A notification holds under 8,000 bytes.
CREATE FUNCTION leases.announce_events(first bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('bedkeeper_leases', 'event ' || string_agg(coalesce(e.lease_id::text, ''), ' '))
    FROM leases.events e WHERE e.sequence >= first GROUP BY (e.sequence - first) / 200;
END $$;
