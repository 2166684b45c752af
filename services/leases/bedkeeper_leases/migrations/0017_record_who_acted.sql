-- The user who acted for the lease's holder, or for the event's actor. Null if they acted for themselves.
ALTER TABLE leases.leases ADD COLUMN acted_by text;
ALTER TABLE leases.events ADD COLUMN acted_by text;
