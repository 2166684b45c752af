"""Runs jobs on beds at most once, and decides what the answers prove."""
