-- A pin keeps keys from the next holder while a service may still be acting on them, even once their lease has ended.

CREATE FUNCTION leases.pin(command leases.pin_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    lease leases.leases := leases.find_lease(command.lease_id);
    wanted text[] := coalesce(nullif(command.keys, '{}'), lease.keys);
    fence jsonb := leases.fence(lease, sender.caller, wanted);
    earlier leases.pins;
    taken text := (SELECT min(k.key) FROM leases.keys k WHERE k.key = ANY (wanted) AND k.pins ? command.service);
BEGIN
    IF leases.unless_found(lease) IS NOT NULL THEN
        RETURN leases.unless_found(lease);
    -- A lab host learns nothing of the leases on other devices.
    ELSIF command.lab_host IS NOT NULL AND NOT lease.keys @> wanted THEN
        RETURN leases.refusal('REASON_NOT_FOUND');
    END IF;
    SELECT p.* INTO earlier FROM leases.pins p WHERE p.service = command.service AND p.pin_id = command.pin_id;
    IF FOUND AND (earlier.retired_at IS NOT NULL OR earlier.lease_id <> lease.lease_id OR NOT earlier.keys @> wanted) THEN
        RETURN leases.refusal('REASON_PIN_CONFLICT');
    ELSIF FOUND OR fence ? 'refused' THEN
        RETURN fence;
    ELSIF taken IS NOT NULL THEN
        RETURN leases.refusal('REASON_PIN_CONFLICT', jsonb_build_object('key', taken));
    END IF;
    PERFORM leases.set_pin(
        command.service, command.pin_id, lease, wanted, command.forbids_preemption, sender.actor, NULL, now, command.lab_host
    );
    RETURN fence;
END $$;

CREATE FUNCTION leases.unpin(command leases.unpin_command, sender leases.sender, now timestamptz) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    pinned leases.keys;
    mark jsonb;
BEGIN
    SELECT k.* INTO pinned FROM leases.pins p JOIN leases.keys k ON k.key = p.keys[1]
    WHERE p.service = command.service AND p.pin_id = command.pin_id AND p.retired_at IS NULL;
    mark := pinned.pins->command.service;
    IF FOUND AND mark->>'lab_host' IS DISTINCT FROM command.lab_host THEN
        RETURN leases.refusal('REASON_NOT_AVAILABLE_TO_YOU');
    -- In release 0.1.0 a broker froze first, and may have stopped before it unpinned.
    ELSIF FOUND AND command.freeze_reason IS NOT NULL AND NOT EXISTS (
        SELECT FROM jsonb_each(pinned.freezes) f
        WHERE f.value->>'actor' = sender.actor AND (f.value->>'frozen_at')::timestamptz > (mark->>'pinned_at')::timestamptz
    ) THEN
        PERFORM leases.set_freeze(p.keys, sender.actor, command.freeze_reason, now)
        FROM leases.pins p WHERE p.service = command.service AND p.pin_id = command.pin_id;
    ELSIF command.freeze_reason IS NOT NULL AND cardinality(command.keys_if_unknown) > 0
        AND NOT EXISTS (SELECT FROM leases.pins p WHERE p.service = command.service AND p.pin_id = command.pin_id)
    THEN
        PERFORM leases.set_freeze(command.keys_if_unknown, sender.actor, command.freeze_reason, now);
    END IF;
    RETURN jsonb_build_object('keys', leases.clear_pin(command.service, command.pin_id, sender.actor, NULL, now));
END $$;

CREATE FUNCTION leases.set_pin(
    owner text, id text, lease leases.leases, wanted text[], forbids_preemption boolean, actor text, reason text,
    now timestamptz, lab_host text DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO leases.pins (service, pin_id, lease_id, keys) VALUES (owner, id, lease.lease_id, wanted);
    UPDATE leases.keys k
    SET pins = coalesce(k.pins, '{}') || jsonb_build_object(owner, jsonb_strip_nulls(jsonb_build_object(
        'pin_id', id, 'lease_id', lease.lease_id, 'pinned_at', now, 'forbids_preemption', forbids_preemption,
        'lab_host', lab_host
    )))
    WHERE k.key = ANY (wanted);
    PERFORM leases.record('EVENT_KIND_PINNED', wanted, lease, actor, reason, now);
END $$;

-- Gives those of the keys that the pin has gained: the ones with no pin of its service, and no other holder.
CREATE FUNCTION leases.extend_pin(pin leases.pins, added text[], actor text, now timestamptz) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    mark jsonb := (SELECT jsonb_build_object(pin.service, k.pins->pin.service) FROM leases.keys k WHERE k.key = pin.keys[1]);
    gained text[];
BEGIN
    WITH marked AS (
        INSERT INTO leases.keys AS k (key, token, pins) SELECT unnest(added), 0, mark
        ON CONFLICT ON CONSTRAINT one_row_per_key DO UPDATE SET pins = coalesce(k.pins, '{}') || mark
        WHERE (k.pins ? pin.service) IS NOT TRUE AND coalesce(k.lease_id, pin.lease_id) = pin.lease_id
        RETURNING k.key
    )
    SELECT array_agg(marked.key) INTO gained FROM marked;
    IF gained IS NOT NULL THEN
        UPDATE leases.pins p SET keys = p.keys || gained WHERE (p.service, p.pin_id) = (pin.service, pin.pin_id);
        PERFORM leases.record('EVENT_KIND_PINNED', gained, leases.find_lease(pin.lease_id), actor, leases.added_words(gained), now);
    END IF;
    RETURN gained;
END $$;

-- Gives the pin's keys. The id is retired even if its pin has not arrived, so that the late pin cannot leak.
CREATE FUNCTION leases.clear_pin(owner text, id text, actor text, reason text, now timestamptz) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    pin leases.pins;
BEGIN
    INSERT INTO leases.pins AS p (service, pin_id, retired_at) VALUES (owner, id, now)
    ON CONFLICT ON CONSTRAINT one_use_per_pin_id DO UPDATE SET retired_at = now WHERE p.retired_at IS NULL
    RETURNING p.* INTO pin;
    IF owner = 'lease' THEN
        UPDATE leases.leases l SET stop_by = NULL, version = l.version + 1 WHERE l.lease_id = id::uuid;
    END IF;
    IF pin.keys IS NOT NULL THEN
        UPDATE leases.keys k SET pins = nullif(k.pins - owner, '{}')
        WHERE k.key = ANY (pin.keys) AND k.pins->owner->>'pin_id' = id;
        PERFORM leases.drop_hints(pin.keys);
        PERFORM leases.record('EVENT_KIND_UNPINNED', pin.keys, leases.find_lease(pin.lease_id), actor, reason, now);
        PERFORM leases.pin_new_names(pin.lease_id, now);
    END IF;
    RETURN coalesce(pin.keys, '{}');
END $$;

-- The numbers of the event that set a pin, and of the first since then after which others may have touched its keys.
CREATE FUNCTION leases.pin_history(pin leases.pins, OUT pinned bigint, OUT disturbed bigint)
LANGUAGE sql STABLE AS $$
    SELECT first.sequence, (
        SELECT min(e.sequence) FROM leases.event_keys k JOIN leases.events e ON e.sequence = k.sequence
        WHERE k.key = ANY (pin.keys || 'lab'::text) AND k.sequence > first.sequence AND CASE e.kind
            -- A service freezes its own keys while it has a doubt, which may yet settle.
            WHEN 'EVENT_KIND_FROZEN' THEN e.actor <> first.actor
            WHEN 'EVENT_KIND_GRANTED' THEN e.lease_id <> pin.lease_id
            WHEN 'EVENT_KIND_UNPINNED' THEN k.pins->pin.service->>'pin_id' IS DISTINCT FROM pin.pin_id
            WHEN 'EVENT_KIND_ENDED' THEN
                e.lease_id = pin.lease_id AND e.lease->>'end_cause' IN ('END_CAUSE_FORCED', 'END_CAUSE_PREEMPTED')
        END
    )
    FROM leases.events first JOIN leases.event_keys marked ON marked.key = pin.keys[1] AND marked.sequence = first.sequence
    WHERE first.lease_id = pin.lease_id AND first.kind = 'EVENT_KIND_PINNED'
        AND marked.pins->pin.service->>'pin_id' = pin.pin_id
    ORDER BY first.sequence LIMIT 1
$$;
