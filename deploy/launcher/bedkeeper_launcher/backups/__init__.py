"""A whole lab in one file."""
