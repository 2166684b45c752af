-- Which keys lab hosts look after. The inventory says so for each manifest, and units.py sends only what differs.

CREATE FUNCTION leases.set_units(command leases.set_units_command, now timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    units text[] := leases.units_of(command.left_keys || command.dropped_keys) || ARRAY(SELECT n.unit FROM unnest(command.keys) n);
BEGIN
    INSERT INTO leases.conditions AS c (key, unit, lab_host, has_reset) SELECT n.* FROM unnest(command.keys) n
    ON CONFLICT ON CONSTRAINT one_condition_per_key DO UPDATE
    SET lab_host = excluded.lab_host, has_reset = excluded.has_reset, is_checked = c.is_checked AND c.lab_host = excluded.lab_host;
    PERFORM leases.clean_returning_keys(ARRAY(SELECT n.key FROM unnest(command.keys) n WHERE n.has_reset), now);
    INSERT INTO leases.left_keys
    SELECT c.key, CASE WHEN num_nonnulls(k.lease_id, c.lease_end, c.reset_failure) = 0 THEN k.token END
    FROM leases.conditions c JOIN leases.keys k ON k.key = c.key WHERE c.key = ANY (command.left_keys) AND c.has_reset;
    UPDATE leases.conditions c
    SET lab_host = NULL, has_reset = false, is_checked = false, checked_at = NULL, asked_at = NULL, failure = NULL,
        claim_id = NULL, claimed_by = NULL, claimed_at = NULL, claim_until = NULL, claimed_end = NULL, claim_resets = false
    WHERE c.key = ANY (command.left_keys);
    UPDATE leases.conditions c SET report = NULL WHERE c.key = ANY (command.dropped_keys) AND c.lab_host IS NULL;
    PERFORM leases.drop_what_cannot_be_done(units);
    PERFORM leases.settle(units, 'service:inventory', now);
    UPDATE leases.counters c SET units_digest = command.digest WHERE c.singleton;
    RETURN '{}';
END $$;

-- Dropping a device and adding it back must not wash it. One that is held is cleaned when its lease ends.
CREATE FUNCTION leases.clean_returning_keys(keys text[], now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    dirty text[];
BEGIN
    WITH returned AS (DELETE FROM leases.left_keys l WHERE l.key = ANY (keys) RETURNING l.key, l.clean_token)
    SELECT array_agg(r.key) INTO dirty FROM returned r LEFT JOIN leases.keys k ON k.key = r.key
    WHERE k.lease_id IS NULL AND r.clean_token IS DISTINCT FROM coalesce(k.token, 0);
    PERFORM leases.owe_cleaning(dirty, now);
END $$;

-- Nothing waits for a reset that no longer exists, or for a lab host that has never checked the key.
CREATE FUNCTION leases.drop_what_cannot_be_done(units text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE leases.conditions c SET reset_failure = NULL WHERE c.unit = ANY (units) AND NOT c.has_reset AND c.reset_failure IS NOT NULL;
    UPDATE leases.conditions c SET lease_end = NULL, cleaning_since = NULL, owes_reset = false
    WHERE c.unit = ANY (units) AND NOT (c.has_reset OR c.is_checked) AND c.lease_end IS NOT NULL;
    PERFORM leases.free_addresses(
        ARRAY(SELECT c.key FROM leases.conditions c WHERE c.unit = ANY (units) AND NOT (c.has_reset OR c.is_checked)), '{}'
    );
END $$;

-- The new keys may be the same hardware as the old, so they get all that keeps those out of use. With `only_reports`,
-- they have merely joined the same unit.
CREATE FUNCTION leases.cover_by_conditions(old_keys text[], new_keys text[], only_reports boolean, actor text, now timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old leases.conditions;
BEGIN
    SELECT (array_agg(c.report) FILTER (WHERE c.report IS NOT NULL))[1] INTO old.report
    FROM leases.conditions c WHERE c.key = ANY (old_keys);
    SELECT min(c.lab_host), bool_or(c.is_checked), min(c.cleaning_since), bool_or(c.owes_reset), min(c.failure), min(c.reset_failure)
    INTO old.lab_host, old.is_checked, old.cleaning_since, old.owes_reset, old.failure, old.reset_failure
    FROM leases.conditions c WHERE c.key = ANY (old_keys) AND NOT only_reports;
    IF num_nonnulls(old.report, old.cleaning_since, old.failure, old.reset_failure) = 0 THEN
        RETURN;
    END IF;
    old.lease_end := CASE WHEN old.cleaning_since IS NOT NULL THEN gen_random_uuid() END;
    INSERT INTO leases.conditions AS c (
        key, unit, lab_host, is_checked, lease_end, cleaning_since, owes_reset, failure, reset_failure, report
    )
    SELECT named, split_part(named, '/', 1) || '/' || split_part(named, '/', 2), old.lab_host, old.is_checked IS TRUE,
        old.lease_end, old.cleaning_since, old.owes_reset IS TRUE, old.failure, old.reset_failure, old.report
    FROM unnest(new_keys) named
    ON CONFLICT ON CONSTRAINT one_condition_per_key DO UPDATE
    SET lease_end = coalesce(excluded.lease_end, c.lease_end), cleaning_since = least(c.cleaning_since, excluded.cleaning_since),
        is_checked = c.is_checked OR (excluded.is_checked AND c.lab_host = excluded.lab_host) IS TRUE,
        owes_reset = c.owes_reset OR excluded.owes_reset, failure = coalesce(c.failure, excluded.failure),
        reset_failure = coalesce(c.reset_failure, excluded.reset_failure), report = coalesce(c.report, excluded.report);
    PERFORM leases.set_addresses_aside(
        new_keys, ARRAY(SELECT DISTINCT s.address_key FROM leases.set_aside s WHERE s.key = ANY (old_keys) AND NOT only_reports), now
    );
    PERFORM leases.drop_what_cannot_be_done(leases.units_of(new_keys));
    PERFORM leases.settle(leases.units_of(new_keys), actor, now);
    -- So that the inventory says again who looks after them, even if its publish fails.
    UPDATE leases.counters c SET units_digest = NULL WHERE c.singleton;
END $$;
