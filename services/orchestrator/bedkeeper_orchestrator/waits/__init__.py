"""Bookings that the hub waits for, with no client connected."""
