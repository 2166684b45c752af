-- True for a lease that only looks at its devices, and otherwise null.
ALTER TABLE leases.leases ADD is_check boolean;
