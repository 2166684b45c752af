-- Copies of what the inventory and identity know, so that a grant is decided in one transaction.
CREATE TABLE leases.key_rules (
    prefix text,
    pool text,
    -- Null for anybody.
    teams text[],
    longest interval,
    CONSTRAINT one_rule_per_prefix_and_pool PRIMARY KEY (prefix, pool)
);

CREATE TABLE leases.quotas (
    is_team boolean,
    -- '*' for each that has no row of its own.
    name text,
    most int NOT NULL,
    CONSTRAINT one_quota_per_subject PRIMARY KEY (is_team, name)
);

CREATE TABLE leases.members (member text, team text, CONSTRAINT one_row_per_membership PRIMARY KEY (member, team));
CREATE INDEX members_by_team ON leases.members (team);

CREATE TABLE leases.policy (
    singleton boolean DEFAULT true CONSTRAINT one_policy PRIMARY KEY CONSTRAINT policy_is_single CHECK (singleton),
    -- Of the rules and quotas, and of the members. Each is empty while there are none.
    digest text NOT NULL DEFAULT '',
    members_digest text NOT NULL DEFAULT '',
    -- The version of identity's trust from which the members were copied.
    members_version bigint NOT NULL DEFAULT 0
);
INSERT INTO leases.policy DEFAULT VALUES;

CREATE INDEX counted_leases_by_holder ON leases.leases (holder) WHERE ended_at IS NULL AND label <> '';

-- The refusal that keeps a waiter from the front of its line.
ALTER TABLE leases.waiters ADD COLUMN over_quota jsonb;
CREATE INDEX waiters_over_quota ON leases.waiters (caller) WHERE over_quota IS NOT NULL;
DROP INDEX leases.waiters_in_line;
CREATE INDEX waiters_in_line ON leases.waiters (list_id, rank) WHERE in_line AND over_quota IS NULL;
