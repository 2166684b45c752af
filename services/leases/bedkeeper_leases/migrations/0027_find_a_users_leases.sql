-- So that listing one user's leases reads nobody else's. The functions of schedules.sql come with this.
DROP INDEX leases.counted_leases_by_holder;
CREATE INDEX counted_leases_by_holder ON leases.leases (holder, serial) WHERE ended_at IS NULL AND label <> '';
CREATE INDEX unlabelled_leases_by_holder ON leases.leases (holder, serial) WHERE ended_at IS NULL AND label = '';
CREATE INDEX shared_leases ON leases.leases (serial) WHERE ended_at IS NULL AND shares IS NOT NULL;
CREATE INDEX reservations_by_holder ON leases.reservations (holder, ends_at);
