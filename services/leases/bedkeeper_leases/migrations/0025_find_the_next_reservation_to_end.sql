-- Every change asks for the next end. With a condition of its own, a plan that was made while the table was empty
-- cannot read one of the other indexes whole.
DROP INDEX leases.pending_reservations_by_end, leases.pending_reservations_by_holder;
CREATE INDEX pending_reservations_by_end ON leases.reservations (ends_at) WHERE state = 'RESERVATION_STATE_PENDING';
CREATE INDEX pending_reservations_by_holder ON leases.reservations (holder, starts_at) WHERE closed_at IS NULL;
