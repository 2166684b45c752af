-- The types that several files use. Files load in the order of their names, so this one is first.

-- Each command has one type here, and a dataclass with the same fields in commands.py.

CREATE TYPE leases.sender AS (
    -- Who answers for the command: a user, or a service on its own.
    caller text,
    -- Who sent it: the service that acts for the caller, or else the caller.
    actor text,
    request_id text,
    -- Of the request, to tell a retry from a reuse of its id.
    digest text,
    -- An earlier try may yet arrive, and must get the same refusal.
    keeps_refusal boolean,
    -- The user who is acting for the caller, if one is. It goes on the record, and decides nothing.
    acted_by text
);

CREATE TYPE leases.acquire_command AS (
    -- Either all of these keys, or one alternative of a list. A list that is not stored yet comes with its digest.
    keys text[],
    list_digest text,
    list jsonb,
    term leases.term,
    purpose leases.purpose,
    policy leases.hand_over_policy,
    priority int,
    -- A heartbeat lease's TTL. Null for the lab's usual one.
    duration interval,
    -- The terms must allow a booking of this length too.
    keep_for interval,
    process jsonb,
    -- With one, freezes and pins are no obstacle.
    override_reason text,
    note text,
    station text,
    run_id text,
    -- With one, the grant is provisional.
    confirm_within interval,
    -- For a heartbeat lease: no reservation may need its keys within this time.
    needed_for interval,
    -- The reservation that it starts.
    reservation_id uuid,
    -- It is no use of its label.
    is_check boolean,
    -- No pool keeps an admin out.
    is_admin boolean,
    -- With one, the terms do not cap its duration.
    exceed_term_reason text
);
CREATE TYPE leases.wait_command AS (
    -- A leases.acquire_command.
    request jsonb,
    waiter text,
    replica uuid,
    stream uuid,
    timeout interval,
    -- The waiter's, once this stream has had a ticket. A waiter that is missing was then withdrawn, or has timed out.
    deadline timestamptz,
    -- Its list is the start of a longer one, so it may be granted but must not queue.
    is_shortlist boolean,
    is_detached boolean
);
CREATE TYPE leases.reserve_command AS (
    reservation_id uuid,
    -- Set to plan that version of an existing reservation again.
    version bigint,
    -- A leases.acquire_command.
    request jsonb,
    starts_at timestamptz,
    start_order text,
    -- From leases.plan_reservation.
    offer jsonb,
    -- The lab's settings: how many one user may have, how far ahead, and the time to clean a key before a start.
    most int,
    horizon interval,
    cleanup interval
);
CREATE TYPE leases.cancel_reservation_command AS (reservation_id uuid, is_admin boolean);
CREATE TYPE leases.mark_late_command AS (reservation_id uuid, reason text, gives_up_version bigint);
CREATE TYPE leases.detach_command AS (waiter text, stream uuid);
-- `undo` is the leases.sender of a request whose answer its caller never got.
CREATE TYPE leases.leave_command AS (waiter text, undo jsonb, run_id text);
CREATE TYPE leases.confirm_command AS (lease_id uuid);
CREATE TYPE leases.abandon_command AS (lease_id uuid);
CREATE TYPE leases.extend_command AS (
    lease_id uuid, duration interval, may_maintain boolean, is_admin boolean, exceed_term_reason text
);
CREATE TYPE leases.keep_command AS (lease_id uuid, duration interval, may_maintain boolean, is_admin boolean);
-- The rights are the new holder's.
CREATE TYPE leases.transfer_command AS (lease_id uuid, to_user text, may_hold boolean, may_maintain boolean, is_admin boolean);
CREATE TYPE leases.share_command AS (lease_id uuid, colleague text, may_hold boolean, may_maintain boolean, is_admin boolean);
CREATE TYPE leases.unshare_command AS (lease_id uuid, colleague text);
CREATE TYPE leases.yield_command AS (lease_id uuid, process_may_be_running boolean);
CREATE TYPE leases.release_command AS (lease_id uuid, process_may_be_running boolean);
CREATE TYPE leases.force_release_command AS (lease_id uuid, reason text);
CREATE TYPE leases.reclaim_command AS (lease_id uuid, witness jsonb);
-- `lab_host` names the agent or broker whose pin it is. It is null for dispatch.
CREATE TYPE leases.pin_command AS (
    lease_id uuid, service text, lab_host text, pin_id text, keys text[], forbids_preemption boolean
);
-- With a `freeze_reason` it freezes the pin's keys, or `keys_if_unknown` where there is no record of the pin.
CREATE TYPE leases.unpin_command AS (service text, lab_host text, pin_id text, freeze_reason text, keys_if_unknown text[]);
CREATE TYPE leases.freeze_command AS (keys text[], reason text);
CREATE TYPE leases.thaw_command AS (
    keys text[],
    reason text,
    -- Empty for every freeze on the keys.
    freeze_id text,
    -- Also those that others set.
    any_freeze boolean,
    -- Also pins.
    force boolean
);
CREATE TYPE leases.key_addition AS (whole text[], for_production text[], for_maintenance text[], for_freezes text[]);
CREATE TYPE leases.key_renaming AS (old_keys text[], new_keys text[]);
CREATE TYPE leases.renamed_bed AS (old_name text, new_name text, new_prefix text);
CREATE TYPE leases.address_move AS (old_key text, new_key text);
CREATE TYPE leases.cover_new_keys_command AS (
    additions leases.key_addition[], renamings leases.key_renaming[], address_moves leases.address_move[],
    renamed_beds leases.renamed_bed[], most_keys int, dry_run boolean
);
CREATE TYPE leases.unit_key AS (key text, unit text, lab_host text, has_reset boolean);
-- No lab host looks after the `left_keys` any more, and the `dropped_keys` no longer exist.
CREATE TYPE leases.set_units_command AS (keys leases.unit_key[], left_keys text[], dropped_keys text[], digest text);
CREATE TYPE leases.claim_command AS (lab_host text, unit text, claim_id uuid, duration interval);
-- The verdict and the outcome are names from fitness.proto.
CREATE TYPE leases.claim_result AS (
    keys text[], verdict text, reason text, reset_id text, reset_outcome text, has_read_addresses boolean, addresses inet[]
);
CREATE TYPE leases.end_claim_command AS (lab_host text, claim_id uuid, results leases.claim_result[]);
CREATE TYPE leases.request_check_command AS (keys text[], may_maintain boolean);
CREATE TYPE leases.report_command AS (unit text, keys text[], reason text, may_maintain boolean);
CREATE TYPE leases.close_command AS (reason text);
-- No keys stand for the whole lab.
CREATE TYPE leases.reopen_command AS (keys text[], reason text);
CREATE TYPE leases.configure_command AS (
    terms leases.terms[], most_locks int, most_waiters int, most_lock_history_bytes bigint, is_synchronous boolean
);
CREATE TYPE leases.key_rule AS (pool text, prefixes text[], teams text[], longest interval);
CREATE TYPE leases.set_policy_command AS (rules leases.key_rule[], quotas leases.quotas[], digest text);
CREATE TYPE leases.set_members_command AS (members leases.members[], digest text, version bigint);
CREATE TYPE leases.rebuild_command AS (lease_ids uuid[], keys text[]);
CREATE TYPE leases.forget_list_command AS (list_id bigint);
CREATE TYPE leases.forget_locks_command AS (keys text[], unused_for interval);

-- It is no command, since it does not take the lock.
CREATE TYPE leases.heartbeat AS (lease_id uuid, caller text, renewer uuid, number bigint, counts_on_seconds float8);

-- Why a key cannot be granted. Only a booking has a free_at.
CREATE TYPE leases.obstacle AS (grade leases.grade, free_at timestamptz, key text);

-- Who is asking: only earmarks of a lower rank are in their way.
CREATE TYPE leases.asker AS (
    rank bigint,
    overrides boolean,
    -- The end of the gap that they need. Null if no reservation can be in their way.
    until timestamptz,
    -- The reservation that they are starting.
    reservation_id uuid,
    -- These two are set if they are making one.
    starts_at timestamptz,
    cleanup interval
);

-- The keys that would fill an alternative, and the worst obstacle among them. It can be granted if its grade is 'free'.
CREATE TYPE leases.offer AS (
    preference int,
    label text,
    keys text[],
    grade leases.grade,
    free_at timestamptz,
    key text,
    -- Set if nothing but a lack of addresses is in the way.
    pool text,
    lacks_named_keys boolean,
    -- Every key whose freeing could improve the offer.
    hint_keys text[],
    -- The keys that did not come from a pool.
    named_keys text[],
    -- An earmark or an override has shaped it, so it can be no hint for others.
    depends_on_asker boolean,
    -- The label and the keys of each alternative, if it is made of several.
    parts jsonb
);

-- What one search has found out about pools, which many alternatives may share.
CREATE TYPE leases.known_pools AS (questions text[], offers leases.offer[]);
