-- For the notices of reservations that have just moved or been missed.
CREATE INDEX reservations_by_closing ON leases.reservations (closed_at) WHERE closed_at IS NOT NULL;
