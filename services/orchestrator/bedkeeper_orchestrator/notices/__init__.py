"""Notices: made from the other services' records, stored, and sent to the destinations that admins choose."""
