"""Simulated hardware, for the demo lab and the tests."""
