-- Set on a booking that was held by heartbeat until then. See leases.keep.
ALTER TABLE leases.leases ADD COLUMN kept_at timestamptz;
