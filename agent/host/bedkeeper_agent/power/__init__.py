"""Switches devices on and off for their holders, at most once for each request."""
