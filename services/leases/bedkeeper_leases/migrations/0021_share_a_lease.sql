-- By each colleague's name, when the lease was shared with them. Null if there is none.
ALTER TABLE leases.leases ADD COLUMN shares jsonb;
ALTER TYPE leases.event_kind ADD VALUE 'EVENT_KIND_SHARED';
ALTER TYPE leases.event_kind ADD VALUE 'EVENT_KIND_UNSHARED';
