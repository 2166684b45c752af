"""What answers prove, as pure functions."""
