"""Resets and checks the agent's beds, so that only fit ones are handed over."""
